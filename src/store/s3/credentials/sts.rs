//! AssumeRole and AssumeRoleWithWebIdentity. reqsign sends them as GETs, which MinIO refuses, and takes only AWS's ARNs.

use aws_lc_rs::digest;
use bytes::Bytes;
use http::Request;
use reqsign_aws_v4::{Credential, RequestSigner};
use reqsign_core::SignRequest;
use serde::Deserialize;

use super::Session;
use super::context::{ProviderContext, read_token};
use crate::runtime::{Error, Result, Status, causes};
use crate::store::s3::config::Config;
use crate::store::s3::endpoint::aws_domain;

const SESSION_NAME: &str = "ferry";
/// STS gives these with status 400, although they pass.
const TRANSIENT_CODES: [&str; 3] = ["IDPCommunicationError", "Throttling", "RequestLimitExceeded"];

pub struct Role {
    pub arn: String,
    pub session_name: Option<String>,
    pub external_id: Option<String>,
    pub duration_seconds: Option<u32>,
}

pub enum Proof {
    Keys(Credential),
    TokenFile(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Reply {
    #[serde(alias = "AssumeRoleWithWebIdentityResult")]
    assume_role_result: Option<Session>,
    error: Refusal,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Refusal {
    code: String,
    message: String,
}

impl Role {
    pub async fn assume(self, proof: Proof, config: &Config, context: &ProviderContext) -> Result<Credential> {
        self.call(proof, config, context).await.map_err(|error| error.context(format_args!("assuming {}", self.arn)))
    }

    async fn call(&self, proof: Proof, config: &Config, context: &ProviderContext) -> Result<Credential> {
        let region = config.region().unwrap_or_else(|| self.home_region().to_owned());
        let url = config.endpoint("sts").unwrap_or_else(|| format!("https://sts.{region}.{}", aws_domain(&region)));
        let form = self.form(&proof).await?;
        let hash: String =
            digest::digest(&digest::SHA256, &form).as_ref().iter().map(|it| format!("{it:02x}")).collect();
        let request = Request::post(format!("{}/", url.trim().trim_end_matches('/')))
            .header("content-type", "application/x-www-form-urlencoded")
            .header("x-amz-content-sha256", hash);
        let (mut head, form) =
            request.body(form).map_err(|_| Error::invalid("STS's endpoint is not a URL"))?.into_parts();
        if let Proof::Keys(keys) = proof {
            let (signer, keys) = (RequestSigner::new("sts", &region), Credential { expires_in: None, ..keys });
            let signed = signer.sign_request(&context.context(), &mut head, Some(&keys), None).await;
            signed.map_err(|error| Status::Denied.error(format!("cannot sign: {}", causes(&error))))?;
        }
        let response = context.send(Request::from_parts(head, form)).await?;
        let reply: Reply = quick_xml::de::from_reader(&response.body()[..]).unwrap_or_default();
        let (status, Refusal { code, message }) = (response.status().as_u16(), reply.error);
        reply.assume_role_result.and_then(|session| session.credentials.checked()).ok_or_else(|| {
            let text = match &*code {
                "" => format!("the reply (HTTP {status}) has no keys"),
                _ => format!("{code:.100}: {message:.300} (HTTP {status})"),
            };
            let may_pass = matches!(status, 429 | 500..) || TRANSIENT_CODES.contains(&&*code);
            if may_pass { Error::transient(text) } else { Status::Denied.error(text) }
        })
    }

    async fn form(&self, proof: &Proof) -> Result<Bytes> {
        let (action, token) = match proof {
            Proof::Keys(_) => ("AssumeRole", None),
            Proof::TokenFile(path) => {
                let token = read_token(path.clone()).await.map_err(|error| Status::Denied.error(error.message))?;
                ("AssumeRoleWithWebIdentity", Some(token))
            }
        };
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs([("Action", action), ("Version", "2011-06-15"), ("RoleArn", &self.arn)]);
        form.append_pair("RoleSessionName", self.session_name.as_deref().unwrap_or(SESSION_NAME));
        form.extend_pairs(token.map(|token| ("WebIdentityToken", token)));
        form.extend_pairs(self.external_id.as_ref().map(|id| ("ExternalId", id)));
        form.extend_pairs(self.duration_seconds.map(|seconds| ("DurationSeconds", seconds.to_string())));
        Ok(form.finish().into())
    }

    /// A region in the role's partition.
    fn home_region(&self) -> &str {
        match self.arn.split(':').nth(1) {
            Some("aws-cn") => "cn-north-1",
            Some("aws-us-gov") => "us-gov-west-1",
            _ => "us-east-1",
        }
    }
}
