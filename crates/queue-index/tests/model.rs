//! The index against a plain model that keeps one entry for each event.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use queue_index::{Index, LeaseId, PutId, Ranges, Run, State};

const CAPACITY: u64 = 60;

#[derive(Clone, Debug)]
enum Step {
    Reserve(u64),
    Start(usize),
    Cancel(usize),
    Commit { put: usize, skip: u64, roll: bool },
    Lease(u64),
    Renew(usize),
    GiveBack(usize, u64, u64),
    End(usize),
    Finish(u64, u64),
    Hold(u64, u64),
    Unhold(u64, u64),
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let (any, at, length) = (0..100_usize, 0..150_u64, 0..15_u64);
    prop_oneof![
        4 => (1..20_u64).prop_map(Step::Reserve),
        1 => any.clone().prop_map(Step::Start),
        1 => any.clone().prop_map(Step::Cancel),
        4 => (any.clone(), prop_oneof![Just(0), 0..3_u64], prop::bool::weighted(0.3))
            .prop_map(|(put, skip, roll)| Step::Commit { put, skip, roll }),
        4 => (0..25_u64).prop_map(Step::Lease),
        1 => any.clone().prop_map(Step::Renew),
        1 => (any.clone(), at.clone(), length.clone()).prop_map(|(l, a, n)| Step::GiveBack(l, a, n)),
        2 => any.prop_map(Step::End),
        4 => (at.clone(), length.clone()).prop_map(|(a, n)| Step::Finish(a, n)),
        1 => (at.clone(), length.clone()).prop_map(|(a, n)| Step::Hold(a, n)),
        1 => (at, length).prop_map(|(a, n)| Step::Unhold(a, n)),
        2 => (0..8_u64).prop_map(Step::Wait),
    ]
}

#[derive(Default)]
struct Model {
    /// Each event that is not done: its file and state.
    events: BTreeMap<u64, (u64, State)>,
    done: BTreeSet<u64>,
    puts: BTreeMap<PutId, (u64, Option<Instant>)>,
    leases: BTreeMap<LeaseId, Instant>,
    /// Ended ones too, so that late calls are tried.
    all_puts: Vec<PutId>,
    all_leases: Vec<LeaseId>,
    next: u64,
    file: u64,
}

impl Model {
    fn change(&mut self, numbers: std::ops::Range<u64>, from: State, to: State) {
        let states = self.events.range_mut(numbers).map(|(_, (_, state))| state);
        states.filter(|state| **state == from).for_each(|state| *state = to);
    }

    fn end(&mut self, lease: LeaseId) {
        self.leases.remove(&lease);
        self.change(0..u64::MAX, State::Leased(lease), State::Ready);
    }

    fn putting(&self) -> u64 {
        self.puts.values().map(|(count, _)| count).sum()
    }
}

fn pick<T: Copy>(all: &[T], choice: usize) -> Option<T> {
    all.iter().rev().nth(choice % all.len().clamp(1, 5)).copied()
}

fn apply(index: &mut Index, model: &mut Model, now: &mut Instant, step: Step) -> Option<()> {
    let deadline = *now + Duration::from_secs(10);
    match step {
        Step::Reserve(count) => {
            let id = index.reserve(count, deadline);
            assert_eq!(
                id.is_some(),
                model.events.len() as u64 + model.putting() + count <= CAPACITY
            );
            model.puts.insert(id?, (count, Some(deadline)));
            model.all_puts.push(id?);
        }
        Step::Start(choice) => {
            let id = pick(&model.all_puts, choice)?;
            assert_eq!(
                index.start_put(id),
                model.puts.get_mut(&id).map(|put| put.1 = None).is_some()
            );
        }
        Step::Cancel(choice) => {
            let id = pick(&model.all_puts, choice)?;
            assert_eq!(index.cancel_put(id), model.puts.remove(&id).is_some());
        }
        Step::Commit { put, skip, roll } => {
            let id = pick(&model.all_puts, put)?;
            let (count, _) = model.puts.remove(&id)?;
            model.done.extend(model.next..model.next + skip);
            model.file += u64::from(roll);
            let run = Run { file: model.file, offset: model.next, first: model.next + skip, count };
            model.next = run.numbers().end;
            // Numbers that were finished ahead of their time are for recovery alone.
            let is_used = model.done.range(run.first..).next().is_some();
            assert_eq!(index.commit_put(id, run).is_err(), is_used);
            if is_used {
                index.cancel_put(id);
                index.add(run);
            }
            let fresh = run.numbers().filter(|number| !model.done.contains(number));
            model.events.extend(fresh.map(|number| (number, (run.file, State::Ready))));
        }
        Step::Lease(max) => {
            let ready = model.events.iter().filter(|(_, (_, state))| *state == State::Ready);
            let expected: Vec<u64> = ready.map(|(&number, _)| number).take(max as usize).collect();
            let leased = index.lease(max, deadline);
            assert_eq!(leased.is_none(), expected.is_empty());
            let (id, runs) = leased?;
            assert_eq!(runs.iter().flat_map(Run::numbers).collect::<Vec<_>>(), expected);
            model.change(expected[0]..expected.last()? + 1, State::Ready, State::Leased(id));
            model.leases.insert(id, deadline);
            model.all_leases.push(id);
        }
        Step::Renew(choice) => {
            let id = pick(&model.all_leases, choice)?;
            assert_eq!(
                index.renew(id, deadline),
                model.leases.get_mut(&id).map(|d| *d = deadline).is_some()
            );
        }
        Step::GiveBack(choice, at, length) => {
            let id = pick(&model.all_leases, choice)?;
            index.give_back(id, at..at + length);
            model.change(at..at + length, State::Leased(id), State::Ready);
        }
        Step::End(choice) => {
            let id = pick(&model.all_leases, choice)?;
            index.end_lease(id);
            model.end(id);
        }
        Step::Finish(at, length) => {
            let expected = (at..at + length).filter(|number| model.events.remove(number).is_some());
            assert_eq!(index.finish(at..at + length), expected.count() as u64);
            model.done.extend(at..at + length);
        }
        Step::Hold(at, length) => {
            index.hold(at..at + length);
            model.change(at..at + length, State::Ready, State::Held);
        }
        Step::Unhold(at, length) => {
            index.unhold(at..at + length);
            model.change(at..at + length, State::Held, State::Ready);
        }
        Step::Wait(seconds) => {
            *now += Duration::from_secs(seconds);
            let expired = index.expire(*now);
            let puts = model.puts.extract_if(.., |_, (_, due)| due.is_some_and(|due| due <= *now));
            assert_eq!(BTreeSet::from_iter(expired.puts), puts.map(|(id, _)| id).collect());
            let leases: BTreeSet<_> =
                model.leases.iter().filter(|l| *l.1 <= *now).map(|l| *l.0).collect();
            assert_eq!(BTreeSet::from_iter(expired.leases), leases);
            leases.into_iter().for_each(|id| model.end(id));
        }
    }
    Some(())
}

fn assert_same(index: &Index, model: &Model) {
    let pending = index.pending(0..u64::MAX);
    assert!(pending.iter().all(|(run, _)| run.offset <= run.first && run.count > 0));
    let expand = |&(run, state): &(Run, State)| run.numbers().map(move |n| (n, (run.file, state)));
    assert_eq!(pending.iter().flat_map(expand).collect::<BTreeMap<_, _>>(), model.events);
    let merges = |pair: &[(Run, State)]| {
        let ((a, a_state), (b, b_state)) = (pair[0], pair[1]);
        a.file == b.file && a_state == b_state && a.numbers().end == b.first
    };
    assert!(!pending.windows(2).any(merges), "neighbours are left unmerged");

    let counts = index.counts();
    assert_eq!((counts.depth(), counts.putting), (model.events.len() as u64, model.putting()));
    assert_eq!(index.oldest().map(|run| run.first), model.events.keys().next().copied());
    assert_eq!(index.done(), &model.done.iter().map(|&n| n..n + 1).collect::<Ranges>());
    assert_eq!(index.done().iter().flatten().collect::<BTreeSet<_>>(), model.done);
    for file in 0..=model.file {
        let pins = model.events.values().filter(|(held_in, _)| *held_in == file).count() as u64;
        assert_eq!(
            (index.references(file), index.live_files().overlaps(file..file + 1)),
            (pins, pins > 0)
        );
    }
    let deadlines =
        model.puts.values().filter_map(|put| put.1).chain(model.leases.values().copied());
    assert_eq!(index.next_deadline(), deadlines.min());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(300)
    })]

    #[test]
    fn the_index_behaves_as_the_model(steps in prop::collection::vec(step(), 1..120)) {
        let (mut index, mut model, mut now) = (Index::new(CAPACITY), Model::default(), Instant::now());
        for step in steps {
            apply(&mut index, &mut model, &mut now, step);
            assert_same(&index, &model);
        }
    }
}

#[test]
fn a_hundred_thousand_puts_into_ten_files_are_ten_runs() {
    let mut index = Index::new(u64::MAX);
    for number in 0..100_000 {
        index.add(Run { file: number / 10_000, offset: number, first: number, count: 1 });
    }
    assert_eq!((index.counts().runs, index.counts().depth()), (10, 100_000));
}

#[test]
fn a_put_that_would_vanish_or_overfill_is_refused_and_changes_nothing() {
    use queue_index::PutError::{Expired, NumberUsed, TooLarge};

    let run = |first, count| Run { file: 1, offset: 0, first, count };
    let mut index = Index::restore(4, [0..2, 2..5].into_iter().collect(), []);
    let [early, late] = [(); 2].map(|()| index.reserve(2, Instant::now()).unwrap());
    assert_eq!(index.commit_put(early, run(4, 2)), Err(NumberUsed(5)));
    assert_eq!(index.commit_put(early, run(5, 3)), Err(TooLarge(2)));
    assert_eq!(index.commit_put(late, run(7, 2)), Ok(()));
    assert_eq!(index.commit_put(late, run(9, 2)), Err(Expired));
    assert_eq!(index.commit_put(early, run(5, 2)), Err(NumberUsed(9)));
    assert_eq!(index.commit_put(early, run(9, 2)), Ok(()));
    assert_eq!((index.counts().ready, index.counts().putting), (4, 0));
}
