//! Signature Version 4, by reqsign on aws-lc.

use aws_lc_rs::{digest, hmac};
use http::request::Parts;
use reqsign_aws_v4::{Credential, RequestSigner};
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{Context, SignRequest};

use super::endpoint::Endpoint;
use crate::runtime::{Result, Status};

pub struct Signer {
    context: Context,
    signer: RequestSigner,
    /// Sends the token in the header for sessions of S3 Express.
    session_signer: RequestSigner,
}

impl Signer {
    pub fn new(endpoint: &Endpoint) -> Self {
        let signer = || RequestSigner::new(if endpoint.is_express() { "s3express" } else { "s3" }, &endpoint.region);
        Self {
            context: Context::new().with_crypto(AwsLc),
            signer: signer().with_standard_session_token(),
            session_signer: signer(),
        }
    }

    /// The payload is left unsigned, so that it is read only once.
    pub async fn sign(&self, request: &mut Parts, credential: &Credential, is_session: bool) -> Result<()> {
        let signer = if is_session { &self.session_signer } else { &self.signer };
        let signed = signer.sign_request(&self.context, request, Some(credential), None).await;
        signed.map_err(|error| Status::Denied.error(format!("cannot sign with these credentials: {error}")))
    }
}

#[derive(Debug)]
pub struct AwsLc;

impl CryptoProvider for AwsLc {
    fn sha1(&self, input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        array(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        array(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }
}

fn array<const N: usize>(digest: impl AsRef<[u8]>) -> reqsign_core::Result<[u8; N]> {
    digest.as_ref().try_into().map_err(|_| reqsign_core::Error::unexpected("a digest of the wrong length"))
}
