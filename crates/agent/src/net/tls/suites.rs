//! Which protocol versions and cipher suites to use, by Java's names.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::version::{TLS12, TLS13};
use rustls::{ConfigBuilder, ConfigSide, SupportedCipherSuite, WantsVerifier, WantsVersions};

use super::{Names, setting};
use crate::Settings;

const PROTOCOLS: [Names; 2] = [
    ("include-protocols", &[], "flume.ssl.include.protocols", "INCLUDE_PROTOCOLS"),
    (
        "exclude-protocols",
        &["excludeProtocols"],
        "flume.ssl.exclude.protocols",
        "EXCLUDE_PROTOCOLS",
    ),
];
const SUITES: [Names; 2] = [
    ("include-cipher-suites", &[], "flume.ssl.include.cipherSuites", "INCLUDE_CIPHERSUITES"),
    ("exclude-cipher-suites", &[], "flume.ssl.exclude.cipherSuites", "EXCLUDE_CIPHERSUITES"),
];

struct Lists {
    keys: [&'static str; 2],
    included: Vec<String>,
    excluded: Vec<String>,
}

impl Lists {
    fn configure(settings: &mut Settings, [include, exclude]: [Names; 2], help: &str) -> Self {
        let mut list = |names, help| {
            let text = setting(settings, names, help).unwrap_or_default();
            text.split([' ', '\t', ',']).filter(|name| !name.is_empty()).map(String::from).collect()
        };
        let included = list(include, help);
        let excluded = list(exclude, "Those not to use. Exclusion wins.");
        Self { keys: [include.0, exclude.0], included, excluded }
    }

    fn select<T>(&self, settings: &mut Settings, all: Vec<(String, T)>) -> Option<Vec<T>> {
        let known: Vec<_> = all.iter().map(|(name, _)| name.as_str()).collect();
        let help = format!("Penstock has {}", known.join(", "));
        for name in self.included.iter().filter(|name| !known.contains(&name.as_str())) {
            settings.warn(self.keys[0], format!("names {name}, which is never used"), &help);
        }
        let wanted = |name: &String| {
            (self.included.is_empty() || self.included.contains(name))
                && !self.excluded.contains(name)
        };
        let chosen: Vec<_> =
            all.into_iter().filter(|(name, _)| wanted(name)).map(|(_, value)| value).collect();
        if chosen.is_empty() {
            let key = self.keys[usize::from(self.included.is_empty())];
            settings.error(key, "leaves nothing to use", help);
        }
        Some(chosen).filter(|chosen| !chosen.is_empty())
    }
}

pub(super) struct Choice {
    protocols: Lists,
    suites: Lists,
}

fn java_name(suite: SupportedCipherSuite) -> String {
    format!("{:?}", suite.suite()).replace("TLS13_", "TLS_")
}

impl Choice {
    pub(super) fn configure(settings: &mut Settings) -> Self {
        let help = "The only cipher suites to use, by Java's names. Penstock has those with \
            forward secrecy and AES-GCM or ChaCha20.";
        Self {
            protocols: Lists::configure(
                settings,
                PROTOCOLS,
                "Which of `TLSv1.2` and `TLSv1.3` to use.",
            ),
            suites: Lists::configure(settings, SUITES, help),
        }
    }

    pub(super) fn builder<S: ConfigSide>(
        &self,
        settings: &mut Settings,
        start: fn(Arc<CryptoProvider>) -> ConfigBuilder<S, WantsVersions>,
    ) -> Option<ConfigBuilder<S, WantsVerifier>> {
        let all = vec![("TLSv1.3".into(), &TLS13), ("TLSv1.2".into(), &TLS12)];
        let mut versions = self.protocols.select(settings, all)?;
        let all = ring::ALL_CIPHER_SUITES.iter().map(|suite| (java_name(*suite), *suite));
        let cipher_suites = self.suites.select(settings, all.collect())?;
        // A version that has no suite must not be agreed on.
        versions.retain(|version| cipher_suites.iter().any(|suite| suite.version() == *version));
        let provider = CryptoProvider { cipher_suites, ..super::provider() };
        let unfit = |_| {
            let help = "include a suite of an included protocol";
            settings.error(self.suites.keys[0], "leaves nothing to use", help);
        };
        start(Arc::new(provider)).with_protocol_versions(&versions).map_err(unfit).ok()
    }
}
