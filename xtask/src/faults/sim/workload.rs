//! The fixed workloads that the sweeps interrupt at every step.

use tx::Size;

use super::Rig;
use super::traffic::Producer::{Client, Pipelined, Replaying};
use super::traffic::Sink::{Commits, CommitsSome, Hangs, RollsBack};
use super::traffic::Step::{self, *};
use super::traffic::{Producer, Sink};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Workload {
    /// Creates, groups commits, rolls, spills for each reason, recycles, deletes and stops.
    Small,
    /// Transactions of several frames.
    Large,
}

/// Batches are alike, so that a new frame can end just where a stale one starts.
pub(super) fn put(producer: Producer) -> Step {
    Put(3, 600, producer)
}

pub(super) fn take(events: usize, sink: Sink) -> Step {
    Take(Size::events(events), sink)
}

impl Workload {
    /// Sets the rig up, and gives the steps.
    pub(super) fn prepare(self, rig: &mut Rig) -> Vec<Step> {
        // Numbers of one length keep the batches alike.
        rig.oracle.refused(rig.oracle.offer(0, &[0; 100]).0);
        if self == Self::Large {
            rig.options.file.segment_bytes = 640 << 10;
            let large = |producer| Put(3, 100 << 10, producer);
            let steps = [put(Client), large(Client), take(4, Commits), Stop, large(Pipelined)];
            return [&steps[..], &[large(Client), take(3, Commits), WaitMillis(1500)]].concat();
        }
        let group = [put(Pipelined), put(Pipelined), put(Client)];
        [
            &[put(Client), take(2, Commits)][..],
            &group,
            &[take(4, RollsBack), take(5, CommitsSome(0b10110)), WaitMillis(1200)],
            &[put(Replaying), take(20, Commits), put(Replaying), put(Replaying), take(1, Commits)],
            &[WaitMillis(1200), Resend],
            &[put(Replaying); 6],
            &group,
            &[Put(13, 300, Client), take(2, Hangs), take(9, Commits), take(9, Commits), Stop],
            &[take(15, Commits), put(Client), WaitMillis(700), take(40, Commits)],
            &group,
            &[WaitMillis(600), take(4, Commits), WaitMillis(600), put(Pipelined), Save],
            &[take(3, Commits), put(Pipelined), Stop],
        ]
        .concat()
    }
}
