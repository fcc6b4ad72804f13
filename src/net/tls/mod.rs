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
use crate::runtime::{Error, Options, Result, Status, read_settings};

/// The DER tags SEQUENCE and `[0]`.
const TRUSTED_USES: u8 = 0x30;
const REJECTED_USES: u8 = 0xa0;

/// A file of authorities to trust in place of the system's.
pub struct Bundle {
    pub path: String,
    /// The option or variable that names it.
    pub source: &'static str,
}

impl Bundle {
    pub fn from_options(options: &mut Options) -> Option<Self> {
        options.text("ca_bundle").map(|path| Self { path, source: "ca_bundle" })
    }
}

/// A configuration that trusts `bundle`, or else the system's roots. A certificate for one of `aliases` is good for
/// any host. It reads files and the environment.
pub fn client_config(
    bundle: Option<&Bundle>,
    aliases: Vec<ServerName<'static>>,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| Status::Internal.error(error.to_string()))?;
    let verifier = match bundle {
        Some(Bundle { path, source }) => BundleVerifier::new(certificates(source, path)?, aliases, provider)
            .ok_or_else(|| Error::invalid(format!("{source} holds no certificate that can be parsed")).about(source))?,
        None if !aliases.is_empty()
            && let Some(verifier) = BundleVerifier::strict(SYSTEM_ROOTS.clone(), aliases, provider) =>
        {
            verifier
        }
        None => return Ok(builder.with_root_certificates(SYSTEM_ROOTS.clone())),
    };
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
    bundle_source: Option<&'static str>,
}

impl Tls {
    pub fn new(
        bundle: Option<Bundle>,
        identity: Option<Arc<SingleCertAndKey>>,
        aliases: Vec<ServerName<'static>>,
    ) -> Result<Self> {
        let builder = client_config(bundle.as_ref(), aliases)?;
        let config = match identity {
            Some(identity) => builder.with_client_cert_resolver(identity),
            None => builder.with_no_client_auth(),
        };
        Ok(Self { config: config.into(), bundle_source: bundle.map(|bundle| bundle.source) })
    }

    pub async fn connect(&self, host: &str, tcp: TcpStream) -> Result<TlsStream> {
        let name = ServerName::try_from(host.to_owned()).map_err(|error| Error::invalid(error.to_string()))?;
        TlsStream::connect(self.config.clone(), name, tcp).await.map_err(|error| {
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => {
                    let advice = match self.bundle_source {
                        Some(source) => format!(
                            "it must be X.509 version 3, in date, name this host, and be in {source} or chain to it; that \
                             file is trusted in place of the system's authorities"
                        ),
                        None => "for a private authority, set the option ca_bundle".to_owned(),
                    };
                    Status::Unavailable.error(format!("TLS: {error} ({advice})"))
                }
                Some(rustls::Error::InvalidMessage(_)) => {
                    Error::transient(format!("TLS: {error} (if that port has no TLS, use http:// or valkey://)"))
                }
                _ => Error::transient(format!("TLS: {error}")),
            }
        })
    }
}
