//! Events into local files, a new one at each interval.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::rolling_file::{OutputFile, create_directory, mend_abandoned};
use super::{Delivery, Sink, SinkSetup};
use crate::{Kind, Settings, Value};

/// The buffer is kept between batches up to this size.
const KEPT_BUFFER_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
struct Config {
    directory: PathBuf,
    interval: Duration,
    newline: bool,
    /// Whether a name has the time of its opening, and not that of the sink's start.
    stamp_each_file: bool,
    prefix: String,
    extension: String,
}

/// A time, where Flume reads a negative one as zero.
#[derive(Default)]
struct Interval(Duration);

impl Value for Interval {
    fn parse(text: &str) -> Result<Self, String> {
        let negative = text.parse::<i64>().is_ok_and(i64::is_negative);
        Duration::parse(if negative { "0" } else { text }).map(Self)
    }
}

fn name_part(settings: &mut Settings, key: &'static str, help: &str) -> String {
    let part: String = settings.key(key, help).optional("none").unwrap_or_default();
    if part.contains(|c: char| c == '/' || c.is_control()) {
        settings.error(key, "is not part of a file's name", "put directories in `sink.directory`");
    }
    part
}

pub(super) fn kind() -> Kind<SinkSetup> {
    let summary = "Appends each body to a local file, and syncs it before the events are committed. A file is created \
        with its first event and never overwritten. After a kill, the next start cuts off an unfinished last line, on \
        file systems with extended attributes.";
    Kind::new("file_roll", summary, |settings| {
        let directory: PathBuf = settings.key("sink.directory", "Where the files go. It is created if it is missing.").required();
        if let Some(file) = directory.ancestors().find(|path| path.is_file()) {
            let problem = format!("cannot be a directory while {} is a file", file.display());
            settings.warn("sink.directory", problem, "until it can, events wait in the channel");
        }
        let Interval(interval) = settings.key("sink.rollInterval", "How long a file is written to. With 0, there is one file for each start.").or("30s");
        let batch_size = settings.key("sink.batchSize", "The most events that share one sync.").batch_size(100);
        settings.key("sink.serializer", "The body alone; headers are not written.").one_of(&[
            ("text", ()),
            ("org.apache.flume.serialization.BodyTextEventSerializer$Builder", ()),
        ]);
        let config = Config {
            directory,
            interval,
            newline: settings.key("sink.serializer.appendNewline", "Whether each body is followed by LF.").or("true"),
            stamp_each_file: settings
                .key("sink.pathManager", "`DEFAULT` names files `<start time in ms>-<n>`. `ROLLTIME` names them `<yyyyMMddHHmmss>-<n>`, by the local time of their opening.")
                .one_of(&[
                    ("DEFAULT", false),
                    ("ROLLTIME", true),
                    ("org.apache.flume.formatter.output.DefaultPathManager$Builder", false),
                    ("org.apache.flume.formatter.output.RollTimePathManager$Builder", true),
                ]),
            prefix: name_part(settings, "sink.pathManager.prefix", "Goes before each name."),
            extension: name_part(settings, "sink.pathManager.extension", "Goes after each name and a dot."),
        };
        SinkSetup::new(move || FileRoll::new(config.clone())).batch_size(batch_size)
    })
    .also_named(&["org.apache.flume.sink.RollingFileSink"])
}

struct FileRoll {
    config: Config,
    stamp: String,
    /// The number of the last file with that stamp that holds anything.
    number: u64,
    /// The open file, and when to close it.
    current: Option<(OutputFile, Option<Instant>)>,
    buffer: Vec<u8>,
}

impl FileRoll {
    fn new(config: Config) -> anyhow::Result<Self> {
        create_directory(&config.directory)?;
        mend_abandoned(&config.directory)?;
        let stamp = jiff::Timestamp::now().as_millisecond().to_string();
        Ok(Self { config, stamp, number: 0, current: None, buffer: Vec::new() })
    }

    /// Starts a file with what is in the buffer.
    fn start_file(&mut self) -> anyhow::Result<()> {
        let Config { directory, interval, newline, stamp_each_file, prefix, extension } =
            &self.config;
        if *stamp_each_file {
            let stamp = jiff::Zoned::now().strftime("%Y%m%d%H%M%S").to_string();
            if stamp != self.stamp {
                (self.stamp, self.number) = (stamp, 0);
            }
        }
        create_directory(directory)?;
        let dot = if extension.is_empty() { "" } else { "." };
        loop {
            let name = format!("{prefix}{}-{}{dot}{extension}", self.stamp, self.number + 1);
            if let Some(mut file) = OutputFile::create(directory.join(name), *newline)? {
                file.append(&self.buffer)?;
                self.current =
                    Some((file, (!interval.is_zero()).then(|| Instant::now() + *interval)));
            }
            self.number += 1;
            if self.current.is_some() {
                return Ok(());
            }
        }
    }
}

impl Sink for FileRoll {
    fn send(&mut self, delivery: Delivery) -> anyhow::Result<()> {
        self.buffer.clear();
        for event in delivery.events() {
            self.buffer.extend_from_slice(event.body());
            self.buffer.extend(self.config.newline.then_some(b'\n'));
        }
        match &mut self.current {
            _ if self.buffer.is_empty() => {}
            Some((file, _)) => file.append(&self.buffer)?,
            None => self.start_file()?,
        }
        delivery.delivered();
        Ok(())
    }

    fn tick(&mut self) -> anyhow::Result<Option<Instant>> {
        self.current.take_if(|(file, close_at)| {
            !file.sound || close_at.is_some_and(|at| at <= Instant::now())
        });
        self.buffer.clear();
        self.buffer.shrink_to(if self.current.is_some() { KEPT_BUFFER_BYTES } else { 0 });
        Ok(self.current.as_ref().and_then(|(_, close_at)| *close_at))
    }
}
