//! Translates ferry.h into the declarations that src/ffi.rs includes, and sets the command's search path for the library.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const HEADER: &str = "../include/ferry.h";

fn main() {
    // Where dlopen finds the library, from an installed prefix that may have been moved.
    let arch = env::var("CARGO_CFG_TARGET_ARCH").expect("cargo sets it");
    println!("cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN/../lib:$ORIGIN/../lib64:$ORIGIN/../lib/{arch}-linux-gnu");
    println!("cargo::rerun-if-changed={HEADER}");
    let out = Path::new(&env::var("OUT_DIR").expect("cargo sets it")).join("ferry.rs");
    fs::write(out, translate(&fs::read_to_string(HEADER).expect("the header is readable")))
        .expect("OUT_DIR is writable");
}

/// It knows only the C that cbindgen writes, which is why it needs no libclang, as bindgen would.
fn translate(header: &str) -> String {
    let is_code = |line: &&str| !line.trim_start().starts_with(['/', '#']) && !line.contains("extern \"C\"");
    let code = header.lines().filter(is_code).collect::<Vec<_>>().join(" ");
    let (mut types, mut functions) = (String::new(), String::new());
    for statement in code.split(';').map(str::trim).filter(|statement| !statement.is_empty()) {
        let (head, arguments) =
            statement.strip_suffix(')').and_then(|it| it.rsplit_once('(')).unwrap_or((statement, ""));
        let arguments = arguments.split(',').filter(|it| !matches!(*it, "" | "void")).map(|it| declaration(it).1);
        let arguments = arguments.collect::<Vec<_>>().join(", ");
        let returns = |kind: &str| if kind == "c_void" { String::new() } else { format!(" -> {kind}") };
        let _ = if let Some(field) = head.strip_prefix("typedef struct {") {
            let (name, kind) = declaration(field);
            write!(types, "#[repr(C)] #[derive(Clone, Copy, Default)] pub struct NAME {{ pub {name}: {kind},")
        } else if let Some(name) = head.strip_prefix("} ") {
            types = types.replace("NAME", name);
            writeln!(types, "}}")
        } else if head.starts_with("typedef struct") {
            writeln!(types, "pub type {} = c_void;", declaration(head).0)
        } else if let Some(alias) = head.strip_prefix("typedef ") {
            match declaration(&alias.replace("(*", "").replace(')', "")) {
                (name, kind) if head == statement => writeln!(types, "pub type {name} = {kind};"),
                (name, kind) => {
                    writeln!(types, "pub type {name} = Option<extern \"C\" fn({arguments}){}>;", returns(&kind))
                }
            }
        } else {
            match declaration(head) {
                (name, kind) if head == statement => write!(types, " pub {name}: {kind},"),
                (name, kind) => writeln!(functions, "{}({arguments}){};", &name["ferry_".len()..], returns(&kind)),
            }
        };
    }
    format!("{types}functions! {{ Api, \"ferry_\",\n{functions}}}")
}

/// The name and the Rust type, of such as `const char *const *options`.
fn declaration(text: &str) -> (String, String) {
    let spaced = text.replace('*', " * ");
    let mut words: Vec<_> = spaced.split_whitespace().collect();
    let (name, mut kind, mut is_const) = (words.pop().unwrap_or_default(), String::new(), false);
    for word in words {
        match word {
            "const" => is_const = true,
            "*" => kind = format!("*{} {kind}", if std::mem::take(&mut is_const) { "const" } else { "mut" }),
            "void" | "char" | "double" => kind = format!("c_{word}"),
            "size_t" => kind = "usize".to_owned(),
            _ if word.ends_with("_t") => kind = word.replace("uint", "u").replace("int", "i").replace("_t", ""),
            _ => kind = word.to_owned(),
        }
    }
    (name.to_owned(), kind)
}
