//! Which of a model's files a pull wants.

use crate::fs::tree::Rules;

const WEIGHT_SUFFIXES: [&str; 14] = [
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".gguf",
    ".ckpt",
    ".distcp",
    ".h5",
    ".msgpack",
    ".npz",
    ".onnx",
    ".onnx_data",
    ".ot",
    ".tflite",
];
const TOKENIZER_PARTS: [&str; 8] =
    ["tokenizer", "config.json", "chat_template", "vocab", "merges", "special_tokens", "added_tokens", "tekken"];
/// Templates, SentencePiece and BPE models, and the code of a custom tokenizer.
const TOKENIZER_SUFFIXES: [&str; 6] = [".jinja", ".model", ".spm", ".tiktoken", ".codes", ".py"];

/// Each mode takes all that those before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Tokenizer,
    NoWeights,
    Full,
}

impl Mode {
    pub const CHOICES: [(&str, Self); 3] =
        [("full", Self::Full), ("no_weights", Self::NoWeights), ("tokenizer", Self::Tokenizer)];

    /// The narrowest mode that takes this file.
    pub fn of(path: &str) -> Self {
        let name = path.rsplit('/').next().unwrap_or(path).to_ascii_lowercase();
        let ends_in = |suffixes: &[&str]| suffixes.iter().any(|suffix| name.ends_with(suffix));
        let is_tokenizer = name.starts_with("tokenizer") && !name.ends_with(".safetensors");
        if ends_in(&WEIGHT_SUFFIXES) && !is_tokenizer {
            Self::Full
        } else if ends_in(&TOKENIZER_SUFFIXES) || TOKENIZER_PARTS.iter().any(|part| name.contains(part)) {
            Self::Tokenizer
        } else {
            Self::NoWeights
        }
    }
}

/// The files that a pull asks for.
#[derive(Clone)]
pub struct Selection {
    pub mode: Mode,
    pub rules: Rules,
}

impl Selection {
    pub fn takes(&self, name: &str) -> bool {
        Mode::of(name) <= self.mode && self.rules.selects(name)
    }
}
