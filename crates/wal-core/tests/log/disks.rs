//! Both file systems keep one contract, and the simulated one loses what it may. Every crash test
//! rests on that.

use std::collections::BTreeSet;
use std::io::{ErrorKind, IoSlice, Result};
use std::path::Path;

use wal_core::fs::{Access, File, FileSystem, OsFileSystem};
use wal_core::sim::{Fault, Operation, SimDisk};

use crate::*;

fn write(file: &dyn File, byte: u8, offset: u64) -> Result<usize> {
    file.write_at(&[IoSlice::new(&[byte; 512])], offset)
}

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

fn contract(disk: &dyn FileSystem, root: &Path) -> Result<()> {
    let (dir, path) = (root.join("dir"), root.join("dir/./file"));
    assert_eq!(kind(disk.sync_dir(&dir)), Some(ErrorKind::NotFound));
    disk.create_dir(&dir)?;
    let file = disk.open(&path, Access::Create)?;
    assert_eq!(kind(disk.open(&dir.join("file"), Access::Create)), Some(ErrorKind::AlreadyExists));
    file.allocate(5000)?;
    write(&*file, 7, 1000).and_then(|_| file.sync())?;
    let mut bytes = [1; 2];
    assert_eq!((file.size()?, file.read_at(&mut bytes, 999)?, bytes), (5000, 2, [0, 7]));

    let lock = disk.lock(&dir)?;
    assert_eq!(kind(disk.lock(&dir)), Some(ErrorKind::WouldBlock));
    drop(lock);
    disk.lock(&dir)?;

    assert_eq!(disk.list(&dir)?, ["file"]);
    disk.remove(&path)?;
    assert_eq!((disk.list(&dir)?.len(), kind(file.sync())), (0, Some(ErrorKind::NotFound)));
    Ok(())
}

#[test]
fn both_keep_the_contract() -> Result<()> {
    contract(&OsFileSystem, tempfile::tempdir()?.path())?;
    contract(&SimDisk::new(1), Path::new("/"))
}

/// What one sector holds after `act` and a restart, over many seeds. It was synced as 1.
fn outcomes(act: fn(&SimDisk, &dyn File)) -> Vec<u8> {
    let run = |seed| {
        let disk = SimDisk::new(0);
        disk.reseed(seed);
        disk.set_content("/file", Some(vec![1; 512]));
        act(&disk, &*disk.open(Path::new("/file"), Access::Write).expect("it opens"));
        disk.restart();
        disk.content("/file").expect("it is there")[0]
    };
    (0..100).map(run).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn only_a_sync_or_a_mere_kill_keeps_a_write() {
    let twice_then_cut = |disk: &SimDisk, file: &dyn File| {
        write(file, 2, 0).and(write(file, 3, 0)).unwrap();
        disk.cut_power();
        assert!(disk.is_down() && file.sync().is_err());
    };
    assert_eq!(outcomes(twice_then_cut), [1, 2, 3]);
    assert_eq!(outcomes(|_, file| write(file, 2, 0).and_then(|_| file.sync()).unwrap()), [2]);
    assert_eq!(outcomes(|disk, file| write(file, 2, 0).map(|_| disk.kill()).unwrap()), [2]);
}

#[test]
fn a_second_sync_does_not_save_what_a_failed_one_dropped() {
    let fail_then_retry = |disk: &SimDisk, file: &dyn File| {
        write(file, 2, 0).unwrap();
        disk.inject(|_| Some(Fault::Io));
        file.sync().unwrap_err();
        disk.heal();
        file.sync().unwrap();
    };
    assert_eq!(outcomes(fail_then_retry), [1, 2]);
}

#[test]
fn the_power_goes_at_the_chosen_step_and_old_handles_stay_dead() {
    let disk = SimDisk::new(1);
    disk.cut_power_at(3);
    let file = disk.open(Path::new("/file"), Access::Create).unwrap();
    assert_eq!([(); 3].map(|()| file.size().is_ok()), [true, true, false]);
    assert_eq!(disk.steps(), 4);
    disk.restart();
    assert!(file.size().is_err() && disk.list(Path::new("/")).is_ok());
}

#[test]
fn a_volume_holds_its_size_and_no_more() {
    let disk = SimDisk::new(1);
    disk.set_volume_size("/", 1024);
    let file = disk.open(Path::new("/file"), Access::Create).unwrap();
    write(&*file, 1, 512).unwrap();
    let refusals = [
        kind(write(&*file, 1, 513)),
        kind(file.allocate(1025)),
        kind(disk.open(Path::new("/other"), Access::Create)),
    ];
    assert_eq!(refusals, [Some(ErrorKind::StorageFull); 3]);
}

#[test]
fn background_work_runs_a_step_at_a_time() {
    let fixture = Fixture::new(1);
    let _log = fixture.open();
    assert!(fixture.sim.step());
    fixture.settle();
    assert!(!fixture.sim.step());
}

#[test]
fn a_directory_that_fails_otherwise_than_by_being_full_stops_the_opening() {
    let mut fixture = Fixture::new(1);
    fixture.options.directories.push("/second".into());
    fixture.sim.disk().inject(|call| {
        (call.operation == Operation::CreateDir && call.path == Path::new("/second"))
            .then_some(Fault::Io)
    });
    assert!(matches!(fixture.try_open(), Err(Error::Io { action: "create", .. })));
}
