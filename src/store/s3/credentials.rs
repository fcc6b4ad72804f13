//! Who a bucket's requests are signed as.

use reqsign_aws_v4::Credential;

use crate::runtime::{Env, Error, Options, Result, Status};
use crate::store::Location;

pub enum Credentials {
    Anonymous,
    Fixed(Credential),
    Missing,
}

impl Credentials {
    pub fn new(location: &Location, options: &mut Options, env: &Env) -> Result<Self> {
        let given = ["access_key_id", "secret_access_key", "session_token"].map(|name| options.text(name));
        // A key from one source never goes with a secret from another.
        let [id, secret, session_token] = if given.iter().any(Option::is_some) {
            given
        } else {
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].map(|name| env.first(&[name]))
        };
        match (id, secret) {
            _ if location.anonymous => Ok(Self::Anonymous),
            (Some(access_key_id), Some(secret_access_key)) => {
                Ok(Self::Fixed(Credential { access_key_id, secret_access_key, session_token, expires_in: None }))
            }
            (None, None) => Ok(Self::Missing),
            _ => Err(Error::invalid("access_key_id and secret_access_key must be given together")),
        }
    }

    pub fn current(&self) -> Result<Option<&Credential>> {
        match self {
            Self::Anonymous => Ok(None),
            Self::Fixed(credential) => Ok(Some(credential)),
            Self::Missing => Err(Status::Denied.error(
                "no credentials in the options or in AWS_ACCESS_KEY_ID; for a public bucket use s3://anonymous@bucket",
            )),
        }
    }
}
