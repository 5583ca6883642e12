//! What all network edges share: listening, limits on clients, and HTTP.

mod budget;
pub(crate) mod http;
mod listener;

pub(crate) use budget::{Budget, Held};
pub(crate) use listener::{Address, Listener, close_gently};
