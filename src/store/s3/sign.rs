//! Signature Version 4 for requests to a bucket.
//!
//! reqsign signs our calls to STS, but here it would be a tenth of a small read: it derives the key, formats the time and
//! parses the URI anew for each request. A test holds this signer to reqsign's results.

use std::sync::Arc;
use std::time::SystemTime;

use aws_lc_rs::{digest, hmac};
use http::HeaderValue;
use http::header::{AUTHORIZATION, HOST, HeaderName};
use http::request::Parts;
use parking_lot::Mutex;
use reqsign_aws_v4::Credential;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::time::Timestamp;

use crate::runtime::{Result, Status};
use crate::store::unix_ms;

const DATE: HeaderName = HeaderName::from_static("x-amz-date");
const PAYLOAD_HASH: HeaderName = HeaderName::from_static("x-amz-content-sha256");
const TOKEN: HeaderName = HeaderName::from_static("x-amz-security-token");
const SESSION_TOKEN: HeaderName = HeaderName::from_static("x-amz-s3session-token");
/// The payload is left unsigned, so that it is read only once.
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";

/// What all signatures with one secret in one second share.
struct Stamp {
    second: i64,
    secret: String,
    time: HeaderValue,
    scope: String,
    key: hmac::Key,
}

pub struct Signer {
    service: &'static str,
    region: String,
    stamp: Mutex<Option<Arc<Stamp>>>,
}

impl Signer {
    pub fn new(region: &str, is_express: bool) -> Self {
        Self {
            service: if is_express { "s3express" } else { "s3" },
            region: region.to_owned(),
            stamp: Mutex::default(),
        }
    }

    /// The URI must be escaped as SigV4 escapes it, and no header may be repeated. `is_session` is for S3 Express.
    pub fn sign(&self, request: &mut Parts, credential: &Credential, is_session: bool) -> Result<()> {
        self.sign_at(unix_ms(SystemTime::now()) / 1000, request, credential, is_session).ok_or_else(|| {
            Status::Denied.error("cannot sign: the access key id or session token holds a control character")
        })
    }

    fn sign_at(&self, second: i64, request: &mut Parts, credential: &Credential, is_session: bool) -> Option<()> {
        let (stamp, headers) = (self.stamp(second, &credential.secret_access_key)?, &mut request.headers);
        headers.insert(HOST, request.uri.authority()?.as_str().parse().ok()?);
        headers.insert(DATE, stamp.time.clone());
        headers.insert(PAYLOAD_HASH, HeaderValue::from_static(UNSIGNED));
        if let Some(token) = &credential.session_token {
            headers.insert(if is_session { SESSION_TOKEN } else { TOKEN }, sensitive(token.clone().into_bytes())?);
        }
        let mut sorted: Vec<_> = headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect();
        sorted.sort_unstable();
        let pairs = request.uri.query().into_iter().flat_map(|query| query.split('&'));
        let mut query: Vec<_> = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
        query.sort_unstable();

        let (mut text, mut names) = (Vec::with_capacity(768), Vec::with_capacity(128));
        append(&mut text, &[request.method.as_str(), "\n", request.uri.path(), "\n"]);
        for (index, (name, value)) in query.into_iter().enumerate() {
            append(&mut text, &[if index == 0 { "" } else { "&" }, name, "=", value]);
        }
        for (index, (name, value)) in sorted.into_iter().enumerate() {
            append(&mut names, &[if index == 0 { "" } else { ";" }, name]);
            append(&mut text, &["\n", name, ":"]);
            for (index, word) in value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).enumerate() {
                append(&mut text, &[if index == 0 { &b""[..] } else { b" " }, word]);
            }
        }
        append(&mut text, &[b"\n\n", &names[..], b"\n", UNSIGNED.as_bytes()]);
        let hash = digest::digest(&digest::SHA256, &text);

        text.clear();
        append(&mut text, &["AWS4-HMAC-SHA256\n", stamp.time.to_str().ok()?, "\n", &stamp.scope, "\n"]);
        append_hex(&mut text, hash.as_ref());
        let signature = hmac::sign(&stamp.key, &text);

        text.clear();
        append(&mut text, &["AWS4-HMAC-SHA256 Credential=", &credential.access_key_id, "/", &stamp.scope]);
        append(&mut text, &[b", SignedHeaders=", &names[..], b", Signature="]);
        append_hex(&mut text, signature.as_ref());
        headers.insert(AUTHORIZATION, sensitive(text)?);
        Some(())
    }

    fn stamp(&self, second: i64, secret: &str) -> Option<Arc<Stamp>> {
        let mut cached = self.stamp.lock();
        if cached.as_ref().is_none_or(|stamp| stamp.second != second || stamp.secret != secret) {
            let time = Timestamp::from_second(second).ok()?;
            let scope = format!("{}/{}/{}/aws4_request", time.format_date(), self.region, self.service);
            let key = |bytes: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, bytes);
            let first = key(format!("AWS4{secret}").as_bytes());
            let key = scope.split('/').fold(first, |last, part| key(hmac::sign(&last, part.as_bytes()).as_ref()));
            let time = time.format_iso8601().parse().ok()?;
            *cached = Some(Arc::new(Stamp { second, secret: secret.to_owned(), time, scope, key }));
        }
        cached.clone()
    }
}

fn append(text: &mut Vec<u8>, pieces: &[impl AsRef<[u8]>]) {
    pieces.iter().for_each(|piece| text.extend_from_slice(piece.as_ref()));
}

fn append_hex(text: &mut Vec<u8>, bytes: &[u8]) {
    text.extend(bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]).map(|digit| b"0123456789abcdef"[digit as usize]));
}

fn sensitive(bytes: Vec<u8>) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(bytes).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// The cryptography that reqsign's credential providers use.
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

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use percent_encoding::utf8_percent_encode;
    use reqsign_aws_v4::RequestSigner;
    use reqsign_core::{Context, SignRequest};

    use super::*;
    use crate::store::s3::endpoint::ESCAPED_IN_KEYS;

    #[test]
    fn it_signs_as_reqsign_does() {
        let (mut random, context) = (fastrand::Rng::with_seed(13), Context::new().with_crypto(AwsLc));
        let signers = [Signer::new("eu-west-1", false), Signer::new("eu-west-1", true)];
        for _ in 0..300 {
            let key: String =
                (0..8).map(|_| random.choice("a/. +%é~&=".chars().collect::<Vec<_>>()).unwrap()).collect();
            let query = random.choice(["", "?session", "?uploads=", "?b=%2F&a-b=1&a=2"]).unwrap();
            let uri = format!("https://host:9000/{}{query}", utf8_percent_encode(&key, ESCAPED_IN_KEYS));
            // SigV4 signs a run of spaces as one, which reqsign leaves to its caller.
            let tags = random.choice([["\"tag\""; 2], ["two words", " two  words "]]).unwrap();
            let [mut theirs, mut ours] =
                tags.map(|tag| http::Request::put(&uri).header("if-match", tag).body(()).unwrap().into_parts().0);
            let credential = Credential {
                access_key_id: "id".to_owned(),
                secret_access_key: random.choice(["one", "two"]).unwrap().to_owned(),
                session_token: random.bool().then(|| "token".to_owned()),
                expires_in: None,
            };
            let signer = random.choice(&signers).unwrap();
            let reference = RequestSigner::new(signer.service, &signer.region);
            let before = Timestamp::now().as_second();
            reference.sign_request(&context, &mut theirs, Some(&credential), None).now_or_never().unwrap().unwrap();
            let was_then =
                |second: &i64| theirs.headers[DATE] == Timestamp::from_second(*second).unwrap().format_iso8601();
            let second = (before..=Timestamp::now().as_second()).find(was_then).unwrap();
            signer.sign_at(second, &mut ours, &credential, signer.service == "s3express").unwrap();
            assert_eq!(ours.headers[AUTHORIZATION].to_str().unwrap(), theirs.headers[AUTHORIZATION].to_str().unwrap());
        }
    }
}
