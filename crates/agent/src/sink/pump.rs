//! Moves batches from a channel to a sink, and does all the committing, retrying and renewing.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, never, select};
use tx::{Channel, Size, Take, TakeError, Taking};

use super::dead_letter::Rejection;
use super::delivery::Report;
use super::host::Host;
use super::{DeadLetter, Seat, SinkSetup};
use crate::MAX_EVENT_BYTES;
use crate::text::Throttle;
use crate::watch::{Condition, Counter, Histogram};

/// A thread cannot be killed, so hung sinks are replaced only this many times over.
const MAX_HUNG_SINKS: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct SinkCounters {
    pub started: Counter,
    pub ended: Counter,
    pub errors: Counter,
    pub attempted: Counter,
    pub delivered: Counter,
    pub rejected: Counter,
    pub dead_letters: Counter,
    pub full_batches: Counter,
    pub short_batches: Counter,
    pub write_failures: Counter,
    pub read_failures: Counter,
    pub figures: crate::figures::Figures,
    pub latency: Histogram,
    pub failing: Condition,
    /// The rejected event that stays in the channel.
    pub blocked: Condition,
}

/// Where a sink stands in its agent.
#[derive(Debug)]
pub(crate) struct Place {
    pub channel: Arc<dyn Channel>,
    pub lease_timeout: Duration,
    pub seat: Seat,
    pub dead_letter: Option<DeadLetter>,
}

/// A handle on a pump's thread.
#[derive(Debug)]
pub(crate) struct Pump {
    finish: Sender<Finish>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

#[derive(Clone, Copy, Debug)]
struct Finish {
    /// Deliver all that waits, not only what is in flight.
    drain: bool,
    deadline: Instant,
}

impl Pump {
    pub(crate) fn start(
        name: &str,
        setup: SinkSetup,
        Place { channel, lease_timeout, seat, dead_letter }: Place,
        counters: Arc<SinkCounters>,
    ) -> std::io::Result<Self> {
        let (finish, orders) = bounded(1);
        let (alive, ended) = bounded(0);
        let limits = Size { events: setup.batch_size, bytes: MAX_EVENT_BYTES as u64 }
            .min(channel.max_batch());
        let _ = setup.supply.set(Arc::downgrade(&channel));
        let worker = Worker {
            name: name.to_owned(),
            patience: setup.deadline.unwrap_or(lease_timeout),
            renew_every: lease_timeout / 3,
            setup,
            seat,
            dead_letter,
            channel,
            limits,
            counters,
            host: None,
            hung: Vec::new(),
            taking: None,
            in_flight: BTreeMap::new(),
            next_id: 0,
            failures: 0,
            resume_at: Instant::now(),
            finish: None,
            trouble: Throttle::default(),
        };
        std::thread::Builder::new().name(format!("pump-{}", name.escape_debug())).spawn(
            move || {
                worker.run(orders);
                drop::<Sender<()>>(alive);
            },
        )?;
        Ok(Self { finish, ended })
    }

    /// Has the sink finish what it holds, or with `drain` all that waits, and then close.
    pub(crate) fn finish(&self, drain: bool, deadline: Instant) {
        let _ = self.finish.try_send(Finish { drain, deadline });
    }

    pub(crate) fn wait(&self, deadline: Instant) {
        let _ = self.ended.recv_deadline(deadline);
    }
}

struct Ring(Sender<()>);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        let _ = self.0.try_send(());
    }
}

struct Flight {
    take: Take,
    bytes: u64,
    give_up_at: Instant,
    renew_at: Instant,
}

struct Worker {
    name: String,
    setup: SinkSetup,
    seat: Seat,
    dead_letter: Option<DeadLetter>,
    channel: Arc<dyn Channel>,
    limits: Size,
    patience: Duration,
    renew_every: Duration,
    counters: Arc<SinkCounters>,

    host: Option<Host>,
    hung: Vec<JoinHandle<()>>,
    taking: Option<Taking>,
    in_flight: BTreeMap<u64, Flight>,
    next_id: u64,
    /// Failures in a row, and when the back-off from them ends.
    failures: u32,
    resume_at: Instant,
    finish: Option<Finish>,
    trouble: Throttle,
}

impl Worker {
    fn run(mut self, mut orders: Receiver<Finish>) {
        let (ring, rung) = bounded(1);
        let waker = Waker::from(Arc::new(Ring(ring)));
        self.seat.occupy(waker.clone());
        loop {
            let now = Instant::now();
            self.watch_deadlines(now);
            let more_to_take = self.feed(&waker, now);
            if let Some(finish) = self.finish {
                if !more_to_take {
                    self.taking = None;
                    let Some(host) = &mut self.host else { return };
                    host.work = None;
                    // A sink may answer from another thread after it has closed.
                    if host.closed && self.in_flight.is_empty() {
                        return;
                    }
                }
                if finish.deadline <= now {
                    return tracing::warn!(
                        "sink {}: did not finish in time, and is abandoned",
                        self.name
                    );
                }
            }
            let reports = self.host.as_ref().map_or_else(never, |host| host.reports.clone());
            let timer = self.next_timer(now).map_or_else(never, crossbeam_channel::at);
            select! {
                recv(reports) -> report => self.hear(report.unwrap_or(Report::Ended)),
                recv(orders) -> finish => {
                    self.finish = Some(finish.unwrap_or(Finish { drain: false, deadline: now }));
                    orders = never();
                }
                recv(rung) -> _ => {}
                recv(timer) -> _ => {}
            }
        }
    }

    fn next_timer(&self, now: Instant) -> Option<Instant> {
        let flights = self.in_flight.values().map(|flight| flight.give_up_at.min(flight.renew_at));
        let resume = Some(self.resume_at).filter(|&resume| resume > now);
        flights.chain(resume).chain(self.finish.map(|finish| finish.deadline)).min()
    }

    /// Gives the sink all the batches that it may have. Returns false once a finishing pump has
    /// none left to give.
    fn feed(&mut self, waker: &Waker, now: Instant) -> bool {
        if self.finish.is_some_and(|finish| !finish.drain) {
            return false;
        }
        // A sink that has failed is tried with one batch.
        let max_in_flight = if self.failures > 0 { 1 } else { self.setup.max_in_flight };
        while self.resume_at <= now && self.in_flight.len() < max_in_flight && self.has_sink() {
            let bytes: u64 = self.in_flight.values().map(|flight| flight.bytes).sum();
            if bytes >= self.setup.max_bytes_in_flight {
                break;
            }
            if !self.seat.may_take() {
                self.taking = None;
                break;
            }
            let taking = self.taking.get_or_insert_with(|| self.channel.take_async(self.limits));
            let Poll::Ready(take) = Pin::new(taking).poll(&mut Context::from_waker(waker)) else {
                return self.finish.is_none();
            };
            self.taking = None;
            match take {
                Ok(take) => self.dispatch(take),
                Err(TakeError::Closed) => {
                    self.finish = Some(Finish { drain: false, deadline: now });
                    return false;
                }
                Err(error) => {
                    self.counters.read_failures.add(1);
                    self.fail(&error.to_string());
                    self.back_off();
                }
            }
        }
        self.finish.is_none() || self.channel.stats().depth > 0
    }

    /// Whether a sink can be sent to, starting one if there is none.
    fn has_sink(&mut self) -> bool {
        if self.host.is_none() {
            self.hung.retain(|thread| !thread.is_finished());
            let started = match self.hung.len() {
                MAX_HUNG_SINKS.. => {
                    Err(std::io::Error::other(format!("{MAX_HUNG_SINKS} earlier ones still hang")))
                }
                _ => Host::start(&self.name, &self.setup),
            };
            match started {
                Ok(host) => self.host = Some(host),
                Err(error) => {
                    self.fail(&format!("cannot be started: {error}"));
                    self.back_off();
                }
            }
            self.counters.started.add(self.host.is_some().into());
        }
        self.host.as_ref().is_some_and(|host| host.work.is_some())
    }

    fn dispatch(&mut self, take: Take) {
        let counters = &self.counters;
        counters.attempted.add(take.len() as u64);
        (if take.len() < self.limits.events {
            &counters.short_batches
        } else {
            &counters.full_batches
        })
        .add(1);
        self.next_id += 1;
        // If the sink has just died, its report of that is on the way and returns the take.
        if let Some(work) = self.host.as_ref().and_then(|host| host.work.as_ref()) {
            let _ = work.try_send((self.next_id, take.batches().to_vec()));
        }
        let now = Instant::now();
        let flight = Flight {
            bytes: take.batches().iter().map(|batch| batch.size().bytes).sum(),
            take,
            give_up_at: later(now, self.patience),
            renew_at: now + self.renew_every,
        };
        self.in_flight.insert(self.next_id, flight);
    }

    fn hear(&mut self, report: Report) {
        match report {
            Report::Progress(id) => {
                let give_up_at = later(Instant::now(), self.patience);
                self.in_flight.entry(id).and_modify(|flight| flight.give_up_at = give_up_at);
            }
            Report::Answer { id, delivered, rejections } => {
                if let Some(Flight { take, .. }) = self.in_flight.remove(&id) {
                    self.settle(take, delivered, rejections);
                }
            }
            Report::Failed(error) => {
                self.counters.errors.add(1);
                self.fail(&format!("{error:#}"));
            }
            Report::Closed => self.host.iter_mut().for_each(|host| host.closed = true),
            Report::Ended => {
                self.back_off();
                self.drop_sink();
            }
        }
    }

    fn fail(&self, reason: &str) {
        self.trouble.warn(format_args!("sink {}: {reason}", self.name));
        // The text of a server's answer may quote an event, so it goes to the log alone.
        let answer = reason.find(" answered ").unwrap_or(reason.len());
        let end = reason[answer..].find(": ").map_or(reason.len(), |at| answer + at);
        self.counters.failing.set(&reason[..end]);
    }

    /// Names the first rejected event that stays, if any does, and none of its content.
    fn note_blocked(&self, take: &Take, rejections: &[Rejection]) {
        let first = rejections
            .first()
            .and_then(|(index, reason)| Some((take.events().nth(*index)?, reason)));
        let Some((event, reason)) = first else { return self.counters.blocked.clear() };
        let (bytes, checksum) = (event.body().len(), crc32fast::hash(event.body()));
        let reason = reason.split(": ").next().unwrap_or_default();
        self.counters.blocked.set(&format!(
            "an event whose body has {bytes} bytes and CRC-32 {checksum:08x} ({reason})"
        ));
    }

    /// Returns the indexes of the events that are now in the dead-letter channel. The rest stay listed.
    fn set_aside(&self, take: &Take, rejections: &mut Vec<Rejection>) -> Vec<usize> {
        let Some((index, reason)) = rejections.first().cloned() else { return Vec::new() };
        self.counters.rejected.add(rejections.len() as u64);
        let (stored, fate) = match &self.dead_letter {
            None => (Vec::new(), "stays in the channel, as there is no deadLetter".to_owned()),
            Some(dead_letter) => match dead_letter.store(&self.name, take, rejections) {
                (stored, None) => (stored, format!("goes to channel {}", dead_letter.name)),
                (stored, Some(error)) => {
                    (stored, format!("may have to wait for channel {} ({error})", dead_letter.name))
                }
            },
        };
        let (name, bytes) =
            (&self.name, take.events().nth(index).map_or(0, |event| event.body().len()));
        self.trouble.warn(format_args!(
            "sink {name}: rejected event {index} of a batch ({bytes} bytes), which {fate}: {reason}"
        ));
        self.counters.dead_letters.add(stored.len() as u64);
        stored
    }

    fn settle(
        &mut self,
        take: Take,
        mut delivered: Vec<std::ops::Range<usize>>,
        mut rejections: Vec<Rejection>,
    ) {
        delivered.sort_by_key(|range| range.start);
        let (mut count, mut counted_to) = (0, 0);
        for range in &delivered {
            let end = range.end.min(take.len()).max(counted_to);
            count += end.saturating_sub(range.start.max(counted_to));
            counted_to = if range.is_empty() { counted_to } else { end };
        }
        rejections.retain(|(index, _)| {
            *index < take.len() && !delivered.iter().any(|range| range.contains(index))
        });
        rejections.sort_by_key(|(index, _)| *index);
        rejections.dedup_by_key(|(index, _)| *index);
        let stored = self.set_aside(&take, &mut rejections);
        let done = count + stored.len();
        self.note_blocked(&take, &rejections);
        match done + rejections.len() < take.len() {
            true => self.counters.failing.begin("it did not deliver its batch"),
            false => self.counters.failing.clear(),
        }
        let waited = take.oldest_put().and_then(|put| put.elapsed().ok());
        self.counters.latency.record(waited.unwrap_or_default(), count as u64);
        delivered.extend(stored.into_iter().map(|index| index..index + 1));
        self.counters.write_failures.add((done < take.len()).into());
        // A rejected event does not slow those behind it, for as long as any get past.
        if done == 0 || done + rejections.len() < take.len() {
            self.back_off();
        } else if self.resume_at <= Instant::now() && std::mem::take(&mut self.failures) > 0 {
            self.seat.report(true);
            tracing::info!("sink {}: delivers again", self.name);
        }
        if let Err(error) = take.commit_only(delivered) {
            self.trouble.warn(format_args!("sink {}: {error}", self.name));
        }
        self.counters.delivered.add(count as u64);
    }

    fn watch_deadlines(&mut self, now: Instant) {
        if self.in_flight.values().any(|flight| flight.give_up_at <= now) {
            tracing::warn!(
                "sink {}: no progress for {:?}, so it is abandoned and replaced",
                self.name,
                self.patience
            );
            self.counters.failing.set(&format!("it made no progress for {:?}", self.patience));
            self.counters.write_failures.add(1);
            self.back_off();
            let thread = self.drop_sink();
            self.hung.extend(thread);
        }
        for flight in self.in_flight.values_mut().filter(|flight| flight.renew_at <= now) {
            flight.take.renew();
            flight.renew_at = now + self.renew_every;
        }
    }

    /// Returns all that the sink holds to the channel.
    fn drop_sink(&mut self) -> Option<JoinHandle<()>> {
        self.taking = None;
        self.in_flight.clear();
        self.counters.ended.add(1);
        self.host.take().map(|host| host.thread)
    }

    fn back_off(&mut self) {
        // Leaving the line lets the channel's other sinks have what this one returns.
        self.taking = None;
        let now = Instant::now();
        // Batches that were in flight together have failed together.
        if self.resume_at > now {
            return;
        }
        self.resume_at = now + self.seat.rest(self.failures);
        self.seat.report(false);
        self.failures = self.failures.saturating_add(1);
    }
}

fn later(now: Instant, delay: Duration) -> Instant {
    now + delay.min(Duration::from_secs(100 * 365 * 86_400))
}
