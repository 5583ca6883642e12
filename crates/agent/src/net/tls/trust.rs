//! Whom to trust. As in Java, a certificate that is itself in the truststore needs no issuer.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
};

#[derive(Debug)]
pub(super) struct Trust {
    /// `None` trusts anyone.
    roots: Option<Arc<RootCertStore>>,
    pinned: Vec<CertificateDer<'static>>,
    verifies_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Trust {
    pub(super) fn anyone() -> Self {
        let algorithms = super::provider().signature_verification_algorithms;
        Self { roots: None, pinned: Vec::new(), verifies_name: false, algorithms }
    }

    pub(super) fn of(pinned: Vec<CertificateDer<'static>>, verifies_name: bool) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(pinned.iter().cloned());
        Self { roots: Some(Arc::new(roots)), pinned, verifies_name, ..Self::anyone() }
    }

    pub(super) fn system(verifies_name: bool) -> Self {
        let authorities = rustls_native_certs::load_native_certs().certs;
        Self { pinned: Vec::new(), ..Self::of(authorities, verifies_name) }
    }

    /// The authorities that must vouch for a certificate, unless it needs none.
    fn roots_for(&self, certificate: &CertificateDer<'_>) -> Option<&Arc<RootCertStore>> {
        self.roots.as_ref().filter(|_| !self.pinned.iter().any(|pinned| pinned == certificate))
    }
}

/// The methods that both verifiers have: the peer must hold its certificate's key.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, certificate, signature, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        if let Some(roots) = self.roots_for(certificate) {
            let algorithms = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, issuers, now, algorithms)?;
        }
        if self.verifies_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for Trust {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let Some(roots) = self.roots_for(certificate) else {
            return Ok(ClientCertVerified::assertion());
        };
        let provider = Arc::new(super::provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(Arc::clone(roots), provider);
        let verifier = verifier.build().map_err(|_| CertificateError::UnknownIssuer)?;
        verifier.verify_client_cert(certificate, issuers, now)
    }

    verify_signatures!();
}
