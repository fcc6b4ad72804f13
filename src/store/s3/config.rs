//! The settings that all AWS tools share: variables, and the profiles in two files.

use std::collections::HashMap;
use std::io;

pub use super::profile_file::Section;
use super::profile_file::parse;
use crate::runtime::{Env, Error, Options, Result, read_settings};

#[derive(Clone)]
pub struct Config {
    pub env: Env,
    /// The option `profile` was given, which outranks credentials in variables.
    pub profile_is_chosen: bool,
    /// By their headings in the config file, such as `profile default`.
    config_file: HashMap<String, Section>,
    /// By the names of their profiles.
    credentials_file: HashMap<String, Section>,
}

/// A profile's sections in the credentials file and in the config file.
#[derive(Clone, Copy)]
pub struct Profile<'a>(pub [Option<&'a Section>; 2]);

impl Profile<'_> {
    pub fn get(self, setting: &str) -> Option<String> {
        self.0.into_iter().flatten().find_map(|section| section.get(setting).cloned())
    }

    pub fn has(self, setting: &str) -> bool {
        self.get(setting).is_some()
    }
}

impl Config {
    pub fn new(options: &mut Options, env: &Env) -> Result<Self> {
        let (chosen, mut env) = (options.text("profile"), env.clone());
        let profile_is_chosen = chosen.is_some();
        if let Some(name) = chosen.or_else(|| env.first(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"])) {
            env.0.insert("AWS_PROFILE".to_owned(), name);
        }
        let (config_file, credentials_file) = Default::default();
        let config = Self { env, profile_is_chosen, config_file, credentials_file }.read_again()?;
        if profile_is_chosen {
            config.profile(config.profile_name()).map_err(|error| error.about("profile"))?;
        }
        Ok(config)
    }

    /// With what the files hold now. It blocks.
    pub fn read_again(mut self) -> Result<Self> {
        let [config, credentials] = self.paths().map(|path| path.as_deref().map_or(Ok(Vec::new()), read_sections));
        // Of two headings that mean the same, the later section replaces the earlier.
        let plain = |heading: String| match shlex::split(&heading).unwrap_or_default().join(" ") {
            words if words == "default" => "profile default".to_owned(),
            words => words,
        };
        self.config_file = config?.into_iter().map(|(heading, section)| (plain(heading), section)).collect();
        self.credentials_file =
            credentials?.into_iter().map(|(name, section)| (name.replace('"', ""), section)).collect();
        Ok(self)
    }

    /// The section with keys in the files of the first boto, which the AWS CLI still reads. It blocks.
    pub fn boto_credentials(&self) -> Result<Option<Section>> {
        let paths =
            self.env.first(&["BOTO_CONFIG"]).map_or(vec!["/etc/boto.cfg".into(), "~/.boto".into()], |it| vec![it]);
        let files = paths.iter().filter_map(|path| self.env.expand(path).ok()).map(|path| read_sections(&path));
        let mut sections = files.collect::<Result<Vec<_>>>()?.into_iter().flatten();
        Ok(sections.find(|(name, keys)| name == "Credentials" && keys.contains_key("aws_access_key_id")).map(|it| it.1))
    }

    pub fn profile_name(&self) -> &str {
        self.env.0.get("AWS_PROFILE").map_or("default", String::as_str)
    }

    pub fn profile(&self, name: &str) -> Result<Profile<'_>> {
        let sections = [self.credentials_file.get(name), self.config_file.get(&format!("profile {name}"))];
        (sections != [None; 2]).then_some(Profile(sections)).ok_or_else(|| {
            let [config, credentials] = self.paths().map(|path| path.unwrap_or_else(|| "(HOME is not set)".to_owned()));
            Error::invalid(format!("there is no profile '{name}' in {config} or {credentials}"))
        })
    }

    /// The first of the variables that is set, or else the profile's setting.
    pub fn get(&self, variables: &[&str], setting: &str) -> Option<String> {
        self.env.first(variables).or_else(|| self.profile(self.profile_name()).ok()?.get(setting))
    }

    pub fn is_true(&self, variable: &str, setting: &str) -> bool {
        self.get(&[variable], setting).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
    }

    pub fn region(&self) -> Option<String> {
        self.get(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region")
    }

    /// `service` is `s3` or `sts`.
    pub fn endpoint(&self, service: &str) -> Option<String> {
        if self.is_true("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls") {
            return None;
        }
        let services = || self.config_file.get(&format!("services {}", self.get(&[], "services")?));
        let variable = self.env.first(&[&format!("AWS_ENDPOINT_URL_{}", service.to_uppercase()), "AWS_ENDPOINT_URL"]);
        let for_service = || services()?.get(&format!("{service}.endpoint_url")).cloned();
        variable.or_else(for_service).or_else(|| self.get(&[], "endpoint_url"))
    }

    fn paths(&self) -> [Option<String>; 2] {
        [("AWS_CONFIG_FILE", "~/.aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")]
            .map(|(variable, default)| self.env.expand(self.env.first(&[variable]).as_deref().unwrap_or(default)).ok())
    }
}

fn read_sections(path: &str) -> Result<Vec<(String, Section)>> {
    match read_settings(path) {
        Ok(text) => Ok(parse(&text)),
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(Error::invalid(format!("{path}: {error}"))),
        // A service often runs with no home, or with someone else's.
        Err(_) => Ok(Vec::new()),
    }
}
