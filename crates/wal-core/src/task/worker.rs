use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::{Mutex, Scheduler, thread};
use crate::Error;

/// One round of background work. It returns when it next wants to run, if ever.
pub(crate) type Step = Box<dyn FnMut() -> Option<Instant> + Send>;

/// The sooner of two optional deadlines.
pub fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

/// Tells a [`Worker`] when to run. It exists before the worker, so shared state can hold it.
#[derive(Clone, Debug)]
pub struct Bell {
    alarm: Arc<Mutex<Alarm>>,
    scheduler: Scheduler,
}

#[derive(Debug, Default)]
struct Alarm {
    due: Option<Instant>,
    stopped: bool,
    thread: Option<thread::Thread>,
}

impl Bell {
    pub fn new(scheduler: &Scheduler) -> Self {
        Self { alarm: Arc::default(), scheduler: scheduler.clone() }
    }

    pub fn ring(&self) {
        self.ring_by(self.scheduler.now());
    }

    /// Makes the worker run no later than `deadline`.
    pub fn ring_by(&self, deadline: Instant) {
        let mut alarm = self.alarm.lock();
        if alarm.due.is_none_or(|due| deadline < due) {
            alarm.due = Some(deadline);
            let thread = alarm.thread.clone();
            drop(alarm);
            thread.inspect(|thread| thread.unpark());
        }
    }

    pub(crate) fn due(&self) -> Option<Instant> {
        self.alarm.lock().due
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.alarm.lock().stopped
    }

    /// Runs a step. The alarm is cleared first, so that a ring during the step is kept.
    pub(crate) fn answer(&self, step: &mut Step) {
        self.alarm.lock().due = None;
        let next = step();
        let mut alarm = self.alarm.lock();
        alarm.due = earliest(alarm.due, next);
    }

    fn serve(&self, mut step: Step) {
        self.alarm.lock().thread = Some(thread::current());
        while !self.is_stopped() {
            match self.due() {
                Some(due) if due <= self.scheduler.now() => self.answer(&mut step),
                due => self.scheduler.park(due),
            }
        }
    }
}

/// A background thread that runs a step whenever its bell rings. Dropping it ends the thread.
#[derive(Debug)]
pub struct Worker {
    bell: Bell,
    thread: Option<thread::JoinHandle<()>>,
}

impl Worker {
    pub fn spawn(
        name: &str,
        bell: &Bell,
        step: impl FnMut() -> Option<Instant> + Send + 'static,
    ) -> Result<Self, Error> {
        #[cfg(feature = "sim")]
        if let Some(tasks) = &bell.scheduler.simulated {
            tasks.add(bell.clone(), Box::new(step));
            return Ok(Self { bell: bell.clone(), thread: None });
        }
        let own = bell.clone();
        let thread = thread::Builder::new()
            .name(name.to_owned())
            .spawn(move || own.serve(Box::new(step)))
            .map_err(Error::io("start the thread", Path::new(name)))?;
        Ok(Self { bell: bell.clone(), thread: Some(thread) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.bell.alarm.lock().stopped = true;
        #[cfg(feature = "sim")]
        if let Some(tasks) = &self.bell.scheduler.simulated {
            tasks.remove_stopped();
        }
        if let Some(handle) = self.thread.take() {
            handle.thread().unpark();
            if handle.thread().id() != thread::current().id() {
                // A panic in the step has been printed already.
                let _ = handle.join();
            }
        }
    }
}
