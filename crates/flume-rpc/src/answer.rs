/// A server's answer to a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// The events are stored.
    Ok,
    /// They are not, perhaps because a channel is full. The client should try again.
    Failed,
    /// The call could not be carried out, for this reason.
    Error(String),
}
