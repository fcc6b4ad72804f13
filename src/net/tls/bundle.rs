//! Trusts what OpenSSL would with a user's own bundle. rustls holds every certificate to the rules of the public web, which
//! one from a plain `openssl req -x509` breaks twice: it calls itself an authority, and has only a common name.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_cert::Certificate;
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage};
use x509_cert::spki::ObjectIdentifier;

type Verdict<T> = Result<T, rustls::Error>;

#[derive(Debug)]
pub struct BundleVerifier {
    strict: Arc<WebPkiServerVerifier>,
    provider: Arc<CryptoProvider>,
    bundle: Vec<CertificateDer<'static>>,
    /// Names that stand for any host.
    aliases: Vec<ServerName<'static>>,
    takes_common_names: bool,
}

impl BundleVerifier {
    /// `None` if no certificate can be parsed.
    pub fn new(
        bundle: Vec<CertificateDer<'static>>,
        aliases: Vec<ServerName<'static>>,
        provider: Arc<CryptoProvider>,
    ) -> Option<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(bundle.iter().cloned());
        let takes_common_names = roots.roots.iter().all(|root| root.name_constraints.is_none());
        Some(Self { bundle, takes_common_names, ..Self::strict(roots, aliases, provider)? })
    }

    /// By the rules of the public web, but for the aliases.
    pub fn strict(
        roots: RootCertStore,
        aliases: Vec<ServerName<'static>>,
        provider: Arc<CryptoProvider>,
    ) -> Option<Self> {
        let strict = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build().ok()?;
        Some(Self { strict, provider, bundle: Vec::new(), aliases, takes_common_names: false })
    }

    /// For one that is marked as an authority, whose chain rustls refuses to look at.
    fn has_signed(&self, server: &Certificate) -> bool {
        let tbs = &server.tbs_certificate;
        let is_authority = matches!(tbs.get::<BasicConstraints>(), Ok(Some((_, constraints))) if constraints.ca);
        let (Ok(signed), algorithms) = (tbs.to_der(), self.provider.signature_verification_algorithms.all) else {
            return false;
        };
        let is_signer = |issuer: Certificate| {
            let key = issuer.tbs_certificate.subject_public_key_info.subject_public_key.raw_bytes();
            issuer.tbs_certificate.subject == tbs.issuer
                && !has_extension(&issuer, rfc5280::ID_CE_NAME_CONSTRAINTS)
                && algorithms.iter().any(|it| it.verify_signature(key, &signed, server.signature.raw_bytes()).is_ok())
        };
        is_authority && self.bundle.iter().filter_map(|issuer| Certificate::from_der(issuer).ok()).any(is_signer)
    }

    /// An authority that is limited to some names could get round that limit with a common name.
    fn may_use_common_name(&self, server: &Certificate, intermediates: &[CertificateDer]) -> bool {
        let is_free = |der: &CertificateDer| {
            Certificate::from_der(der).is_ok_and(|it| !has_extension(&it, rfc5280::ID_CE_NAME_CONSTRAINTS))
        };
        !has_extension(server, rfc5280::ID_CE_SUBJECT_ALT_NAME)
            && self.takes_common_names
            && intermediates.iter().all(is_free)
    }
}

impl ServerCertVerifier for BundleVerifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        let Err(refusal) = self.strict.verify_server_cert(der, intermediates, name, ocsp, now) else {
            return Ok(ServerCertVerified::assertion());
        };
        let Ok(server) = Certificate::from_der(der) else { return Err(refusal) };
        match refusal {
            // The name is checked last, so all else is sound.
            rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. }) => {}
            _ if self.bundle.contains(der) || self.has_signed(&server) => check_dates_and_purpose(&server, now)?,
            _ => return Err(refusal),
        }
        let (parsed, may_use_common_name) =
            (ParsedCertificate::try_from(der)?, self.may_use_common_name(&server, intermediates));
        let fits =
            |name| (may_use_common_name && has_common_name(&server, name)) || verify_server_name(&parsed, name).is_ok();
        if !self.aliases.iter().chain([name]).any(fits) {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.strict.verify_tls12_signature(message, der, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.strict.verify_tls13_signature(message, der, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.strict.supported_verify_schemes()
    }
}

fn has_extension(certificate: &Certificate, id: ObjectIdentifier) -> bool {
    certificate.tbs_certificate.extensions.iter().flatten().any(|extension| extension.extn_id == id)
}

fn check_dates_and_purpose(server: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = &server.tbs_certificate.validity;
    match server.tbs_certificate.get::<ExtendedKeyUsage>().map_err(|_| CertificateError::BadEncoding)? {
        _ if now.as_secs() < validity.not_before.to_unix_duration().as_secs() => Err(CertificateError::NotValidYet),
        _ if now.as_secs() > validity.not_after.to_unix_duration().as_secs() => Err(CertificateError::Expired),
        Some((_, uses)) if !uses.0.contains(&rfc5280::ID_KP_SERVER_AUTH) => Err(CertificateError::InvalidPurpose),
        _ => Ok(()),
    }
}

/// As in OpenSSL, a common name never stands for an IP address.
fn has_common_name(server: &Certificate, name: &ServerName) -> bool {
    let ServerName::DnsName(host) = name else { return false };
    let wildcard = host
        .as_ref()
        .split_once('.')
        .filter(|(_, domain)| domain.contains('.'))
        .map(|(_, domain)| format!("*.{domain}"));
    let fits = |name: &[u8]| {
        [Some(host.as_ref()), wildcard.as_deref()].iter().flatten().any(|it| it.as_bytes().eq_ignore_ascii_case(name))
    };
    let mut attributes = server.tbs_certificate.subject.0.iter().flat_map(|part| part.0.iter());
    attributes.any(|attribute| attribute.oid == rfc4519::CN && fits(attribute.value.value()))
}
