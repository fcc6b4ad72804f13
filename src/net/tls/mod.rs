//! TLS for clients: which roots to trust, and the handshake.

mod bundle;
mod identity;
mod stream;

use std::sync::Arc;

use rustls::client::WantsClientCert;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ConfigBuilder, RootCertStore};
use tokio::net::TcpStream;
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::oid::db::rfc5280::{ANY_EXTENDED_KEY_USAGE, ID_KP_SERVER_AUTH};
use x509_cert::der::{AnyRef, Decode, Reader, SliceReader, Tagged};

use self::bundle::BundleVerifier;
pub use self::identity::identity;
use self::stream::TlsStream;
use crate::runtime::fork::PerProcess;
use crate::runtime::{Error, Result, Status, read_settings};

/// The DER tags SEQUENCE and `[0]`.
const TRUSTED_USES: u8 = 0x30;
const REJECTED_USES: u8 = 0xa0;

/// A configuration that trusts `ca_bundle`, or else the system's roots. It reads files and the environment.
pub fn client_config(ca_bundle: Option<&str>) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| Status::Internal.error(error.to_string()))?;
    let Some(path) = ca_bundle else { return Ok(builder.with_root_certificates(SYSTEM_ROOTS.clone())) };
    let verifier = BundleVerifier::new(certificates("ca_bundle", path)?, provider)?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)))
}

/// The certificates in the PEM file that `option` names.
pub fn certificates(option: &str, path: &str) -> Result<Vec<CertificateDer<'static>>> {
    // PEM text that was passed in place of a path, as it is or encoded, may include a private key.
    let is_contents = path.contains("-----") || path.contains(char::is_control) || path.len() > 255;
    let shown =
        if is_contents { "(not shown: it looks like contents, not a path)".into() } else { format!("'{path}'") };
    let unreadable =
        |error: &dyn std::fmt::Display| Error::invalid(format!("cannot read {option} {shown}: {error}")).about(option);
    // A bundle is made by joining files, each of which may start with a byte order mark.
    let text = read_settings(path).map_err(|error| unreadable(&error))?.replace('\u{feff}', "");
    // OpenSSL has two more labels.
    let text = text.replace(" TRUSTED CERTIFICATE-", " CERTIFICATE-").replace(" X509 CERTIFICATE-", " CERTIFICATE-");
    let found = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
    let found: Vec<_> = found.map_err(|error| unreadable(&error))?.iter().filter_map(without_trust_settings).collect();
    if found.is_empty() {
        Err(Error::invalid(format!("{option} {shown} holds no PEM certificate")).about(option))
    } else {
        Ok(found)
    }
}

/// A TRUSTED CERTIFICATE is followed by the uses that it is trusted and rejected for. `None` unless servers are among them.
fn without_trust_settings(der: &CertificateDer) -> Option<CertificateDer<'static>> {
    let mut reader = SliceReader::new(der).ok()?;
    let certificate = reader.tlv_bytes().ok()?.to_vec();
    if !reader.is_finished() {
        let mut settings = SliceReader::new(AnyRef::decode(&mut reader).ok()?.value()).ok()?;
        while !settings.is_finished() {
            let uses = AnyRef::decode(&mut settings).ok()?;
            let names = |id: ObjectIdentifier| uses.value().windows(id.as_bytes().len()).any(|it| it == id.as_bytes());
            match (u8::from(uses.tag()), names(ID_KP_SERVER_AUTH) || names(ANY_EXTENDED_KEY_USAGE)) {
                (TRUSTED_USES, false) | (REJECTED_USES, true) => return None,
                _ => {}
            }
        }
    }
    Some(certificate.into())
}

/// Read once for the process, since there are hundreds of files. A machine with none can still use plain HTTP.
static SYSTEM_ROOTS: PerProcess<RootCertStore> = PerProcess::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

pub(super) struct Tls {
    config: Arc<ClientConfig>,
    has_bundle: bool,
}

impl Tls {
    pub fn new(ca_bundle: Option<String>, identity: Option<Arc<SingleCertAndKey>>) -> Result<Self> {
        let builder = client_config(ca_bundle.as_deref())?;
        let config = match identity {
            Some(identity) => builder.with_client_cert_resolver(identity),
            None => builder.with_no_client_auth(),
        };
        Ok(Self { config: config.into(), has_bundle: ca_bundle.is_some() })
    }

    pub async fn connect(&self, host: &str, tcp: TcpStream) -> Result<TlsStream> {
        let name = ServerName::try_from(host.to_owned()).map_err(|error| Error::invalid(error.to_string()))?;
        TlsStream::connect(self.config.clone(), name, tcp).await.map_err(|error| {
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => {
                    let advice = if self.has_bundle {
                        "it must be X.509 version 3, in date, name this host, and be in ca_bundle or chain to it"
                    } else {
                        "for a private authority, set the option ca_bundle"
                    };
                    Status::Unavailable.error(format!("TLS: {error} ({advice})"))
                }
                _ => Error::transient(format!("TLS: {error}")),
            }
        })
    }
}
