//! Kafka as a source, a sink and a channel.

use crate::Registry;

pub(crate) fn register(registry: Registry) -> Registry {
    registry
}
