//! The user and password, and a connection's first command.

use super::connection::Connection;
use super::errors::{code, refusal, unexpected};
use super::resp::Value;
use super::url::ValkeyUrl;
use crate::runtime::{Env, Error, Options, Result, Retry, Status, read_secret, threads};

const VARIABLE: &str = "FERRY_VALKEY_PASSWORD";

pub struct Login {
    user: Option<Vec<u8>>,
    password: Option<Vec<u8>>,
    /// Read for each connection, since a token in it may have been renewed.
    file: Option<String>,
    /// Where the password is from, for errors.
    source: &'static str,
}

impl Login {
    pub fn new(url: &ValkeyUrl, options: &mut Options) -> Result<Self> {
        // A chart's template leaves an option empty when it has no value for it.
        let [user, password, file] =
            ["user", "password", "password_file"].map(|name| options.text(name).filter(|text| !text.is_empty()));
        let (password, source) = match (password, &file, &url.password) {
            (Some(_), Some(_), _) => return Err(Error::option("password_file", "cannot be given with password")),
            (Some(password), ..) => (Some(password.into_bytes()), "the option password"),
            (_, Some(file), _) => (Some(read(file)?), "password_file"),
            (.., Some(password)) => (Some(password.clone()), "the URL"),
            _ => (Env::capture().first(&[VARIABLE]).map(|text| text.trim().into()), VARIABLE),
        };
        Ok(Self { user: user.map(String::into_bytes).or(url.username.clone()), password, file, source })
    }

    pub async fn greet(&self, connection: &mut Connection) -> Result<()> {
        let password = match self.file.clone() {
            // It may be empty or missing for a moment, while it is being renewed.
            Some(file) => {
                Some(threads::blocking(move || read(&file)).await.map_err(|it| it.with_retry(Retry::Backoff))?)
            }
            None => self.password.clone(),
        };
        let greeting: &[&[u8]] = match (&self.user, &password) {
            (Some(user), password) => &[b"AUTH", user, password.as_deref().unwrap_or_default()],
            (None, Some(password)) => &[b"AUTH", password],
            // A server that wants a password says so now. It would just hang up on a large value.
            (None, None) => &[b"PING"],
        };
        let reply = connection.call(greeting).await;
        match reply.map_err(|error| error.context("no greeting (do the URL's scheme and the port agree about TLS?)"))? {
            Value::Status => Ok(()),
            Value::Error(reply) if greeting.len() > 1 => Err(self.refusal(&reply)),
            // A server whose snapshots fail refuses PING, but still serves reads.
            Value::Error(reply) if matches!(code(&reply), "NOPERM" | "MISCONF") => Ok(()),
            Value::Error(reply) => Err(refusal(&reply)),
            _ => Err(unexpected()),
        }
    }

    /// Never with the server's words: one that does not know `AUTH` repeats the password.
    fn refusal(&self, reply: &str) -> Error {
        if reply.starts_with("ERR max number of clients") {
            return Error::transient("the server has too many clients: raise its maxclients, or lower max_connections");
        }
        Status::Denied.error(match code(reply) {
            _ if self.password.is_none() => {
                "the user needs a password: give the option password or password_file".into()
            }
            "WRONGPASS" => {
                format!("the user name or password is wrong, or has expired: correct the user, or {}", self.source)
            }
            _ => format!("the server refused the password from {}: if it has no password, give none", self.source),
        })
    }
}

/// The path is not repeated, since it may be the password itself.
fn read(file: &str) -> Result<Vec<u8>> {
    let unreadable = |error| Error::option("password_file", format_args!("cannot be read: {error}"));
    read_secret(file).map(String::into_bytes).map_err(unreadable)
}
