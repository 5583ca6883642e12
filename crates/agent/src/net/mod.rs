//! What all network edges share: listening, limits on clients, and HTTP.

mod budget;
pub(crate) mod http;
pub(crate) mod keystore;
mod listener;
pub(crate) mod rpc;

pub(crate) use budget::{Budget, Held};
pub(crate) use listener::{Address, Listener, close_gently};

pub(crate) fn refuse_tls(settings: &mut crate::Settings, key: &'static str) {
    settings
        .refuse(key, "This version has no TLS, and will not talk in the clear when asked for it.");
}
