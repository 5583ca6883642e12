/// Why bytes were refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// They are not this protocol.
    #[error("expected {expected} at byte {offset} of a message")]
    #[non_exhaustive]
    Malformed {
        /// What should have been there.
        expected: &'static str,
        /// Where, from the start of the message.
        offset: usize,
    },
    /// They exceed a limit.
    #[error("{what} exceeds the limit of {limit} {unit}")]
    #[non_exhaustive]
    TooLarge {
        /// What is too large.
        what: &'static str,
        /// The limit.
        limit: usize,
        /// What it counts.
        unit: &'static str,
    },
    /// The call is neither `append` nor `appendBatch`.
    #[error("there is no call named {0:?}")]
    UnknownCall(String),
    /// The stream is not zlib.
    #[error("the stream is not deflated; both ends must set the same compression-type")]
    NotDeflated,
    /// The peer does not speak TLS, is not trusted, or does not trust this end.
    #[error("TLS failed: {0}")]
    Tls(String),
}
