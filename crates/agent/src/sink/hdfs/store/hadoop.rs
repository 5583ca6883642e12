//! HDFS, through `hdfs-native`.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use hdfs_native::file::{FileReader, FileWriter};
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};

use super::calls::Calls;
use super::site::Site;
use super::{Ending, FileSystem, Mended, NotCreated, Opened, Opener, Output, PATH, Store};
use crate::net::names::THIS_HOST;
use crate::sink::serializer::{Cluster, MAX_SCHEMA_BYTES};
use crate::{ByteSize, Settings, Value};

const PRINCIPAL: &str = "hdfs.kerberosPrincipal";
const KEYTAB: &str = "hdfs.kerberosKeytab";
const PROXY_USER: &str = "hdfs.proxyUser";
const DEFAULT_PORT: u16 = 8020;
const DEFAULT_BLOCK_BYTES: u64 = 128 << 20;
const COPIED_BYTES: usize = 4 << 20;

/// `cluster` is `None` if the path is elsewhere.
pub(super) fn configure(
    settings: &mut Settings,
    cluster: Option<&str>,
    site: &Site,
    timeout: Duration,
) -> Option<Opener> {
    let help = "The Kerberos principal, in which `_HOST` is this host's full name.";
    let principal: Option<String> =
        settings.key(PRINCIPAL, help).optional("that of the ticket cache");
    let keytab: Option<PathBuf> = settings.key(KEYTAB, "The principal's keytab.").optional("none");
    let help = "The user to act as on HDFS.";
    let user: Option<String> =
        settings.key(PROXY_USER, help).optional("`$HADOOP_USER_NAME`, or the agent's own");
    let Some(cluster) = cluster else {
        [PRINCIPAL, KEYTAB, PROXY_USER]
            .into_iter()
            .for_each(|key| settings.note(key, "The path is not on HDFS."));
        return None;
    };
    let login =
        principal.zip(keytab).map(|(principal, keytab)| (principal, keytab.display().to_string()));
    check_login(settings, login.as_ref().map(|(_, keytab)| keytab.as_str()), site);
    let options = write_options(site).unwrap_or_else(|problem| {
        settings.error(PATH, problem, "correct Hadoop's configuration");
        WriteOptions::default()
    });
    let (authority, url, values) = (cluster.to_owned(), url(cluster, site), site.values.clone());
    Some(Arc::new(move || {
        let calls = Calls::new()?;
        // It is given the values that were checked, and no directory to read others from.
        let mut builder =
            ClientBuilder::new().with_config_dir("/dev/null").with_config(values.clone());
        builder = builder.with_url(&url).with_io_runtime(calls.runtime().handle().clone());
        if let Some(user) = user.as_ref().filter(|user| !user.is_empty()) {
            builder = builder.with_user(user);
        }
        if let Some((principal, keytab)) = &login {
            builder =
                builder.with_kerberos_principal(with_host(principal)).with_kerberos_keytab(keytab);
        }
        let client = builder.build().with_context(|| format!("cannot use {url}"))?;
        let (authority, options) = (authority.clone(), options.clone());
        let hadoop = Arc::new(Hadoop {
            client,
            authority,
            options,
            caller: Caller(Arc::new(calls), timeout),
        });
        Ok(Opened { store: hadoop.clone(), files: Some(hadoop.clone()), cluster: Some(hadoop) })
    }))
}

fn check_login(settings: &mut Settings, keytab: Option<&str>, site: &Site) {
    for (key, other) in [(PRINCIPAL, KEYTAB), (KEYTAB, PRINCIPAL)] {
        if settings.is_set(key) && !settings.is_set(other) {
            settings.error(key, format!("needs `{other}`"), "set both, or neither");
        }
    }
    let Some(keytab) = keytab else { return };
    if let Err(error) = std::fs::File::open(keytab) {
        settings.error(KEYTAB, format!("cannot be read: {error}"), "correct it");
    }
    if site.get("hadoop.security.authentication").is_none_or(|kind| kind == "simple") {
        let help = "set `hadoop.security.authentication` to `kerberos` in core-site.xml";
        settings.warn(PRINCIPAL, "is not used, as Hadoop's configuration has no Kerberos", help);
    }
}

fn with_host(principal: &str) -> String {
    match principal.split_once("/_HOST") {
        Some((user, realm)) => format!("{user}/{}{realm}", THIS_HOST.full_name.to_lowercase()),
        None => principal.into(),
    }
}

/// The library takes any name without a port for a name service with several name nodes.
fn url(cluster: &str, site: &Site) -> String {
    let has_port = cluster.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
    if has_port || site.get(&format!("dfs.ha.namenodes.{cluster}")).is_some() {
        return format!("hdfs://{cluster}");
    }
    match site.get(&format!("dfs.namenode.rpc-address.{cluster}")) {
        Some(address) => format!("hdfs://{address}"),
        None => format!("hdfs://{cluster}:{DEFAULT_PORT}"),
    }
}

/// In Hadoop these are the client's to choose, and the library does not read them.
fn write_options(site: &Site) -> Result<WriteOptions, String> {
    fn read<T>(site: &Site, name: &str, parse: fn(&str) -> Option<T>) -> Result<Option<T>, String> {
        let bad = |text| format!("is on a cluster whose `{name}`, `{text}`, is not understood");
        site.get(name).map(|text| parse(text).ok_or_else(|| bad(text))).transpose()
    }
    let block =
        read(site, "dfs.blocksize", |text| ByteSize::parse(text).ok().filter(|size| size.0 > 0))?;
    let umask = read(site, "fs.permissions.umask-mode", |text| u32::from_str_radix(text, 8).ok())?;
    Ok(WriteOptions {
        block_size: Some(block.map_or(DEFAULT_BLOCK_BYTES, |size| size.0)),
        replication: read(site, "dfs.replication", |text| text.parse().ok())?,
        permission: 0o666 & !umask.unwrap_or(0o022),
        ..WriteOptions::default()
    })
}

#[derive(Clone, Debug)]
struct Caller(Arc<Calls>, Duration);

/// An error of the library's, without the stack trace that a name node sends along.
#[derive(Debug)]
struct Failure(HdfsError);

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.to_string().lines().next().unwrap_or_default())
    }
}

impl Caller {
    fn call<T>(&self, call: impl Future<Output = hdfs_native::Result<T>>) -> Result<T> {
        self.0.within(self.1, call)?.map_err(|error| anyhow!(Failure(error)))
    }
}

fn cause(error: &anyhow::Error) -> Option<&HdfsError> {
    error.downcast_ref().map(|Failure(error)| error)
}

fn is_absent(error: &anyhow::Error) -> bool {
    match cause(error) {
        Some(HdfsError::FileNotFound(_)) => true,
        Some(HdfsError::RPCError(class, _)) => class == "java.io.FileNotFoundException",
        _ => false,
    }
}

struct Hadoop {
    client: Client,
    authority: String,
    options: WriteOptions,
    caller: Caller,
}

impl std::fmt::Debug for Hadoop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "hdfs://{}", self.authority)
    }
}

impl Hadoop {
    fn start(&self, path: &str) -> Result<Writing> {
        let writer = self.caller.call(self.client.create(path, &self.options))?;
        let block_bytes = self.options.block_size.unwrap_or(DEFAULT_BLOCK_BYTES);
        Ok(Writing { writer, length: 0, block_bytes, caller: self.caller.clone() })
    }

    fn read(&self, path: &str) -> Result<Reading<'_>> {
        Ok(Reading {
            reader: self.caller.call(self.client.read(path))?,
            at: 0,
            caller: &self.caller,
        })
    }

    /// The library cannot truncate, so a copy of the file's start takes its place.
    fn cut(&self, path: &str, copy: &str, length: u64) -> Result<()> {
        let (mut input, mut output) = (self.read(path)?.take(length), Box::new(self.start(copy)?));
        let mut buffer = vec![0; COPIED_BYTES];
        while let read @ 1.. = input.read(&mut buffer)? {
            output.append(&buffer[..read])?;
        }
        output.close()?;
        self.caller.call(self.client.rename(copy, path, true))
    }
}

impl Store for Hadoop {
    fn create(&self, path: &str) -> Result<Box<dyn Output>> {
        match self.start(path) {
            Ok(writing) => Ok(Box::new(writing)),
            Err(error) if matches!(cause(&error), Some(HdfsError::RPCError(..))) => {
                Err(error.context(NotCreated))
            }
            Err(error) => Err(error.context("cannot create it")),
        }
    }
}

impl FileSystem for Hadoop {
    fn mend(&self, path: &str, ending: Ending) -> Result<Mended> {
        match self.caller.call(self.client.recover_lease(path)) {
            Err(error) if is_absent(&error) => return Ok(Mended::Absent),
            Err(error) => return Err(error.context("cannot recover its lease")),
            Ok(false) => return Ok(Mended::Busy),
            Ok(true) => {}
        }
        // Readers pass over a name that starts with a dot.
        let (directory, name) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
        let copy = format!("{directory}.{name}.cp");
        self.caller.call(self.client.delete(&copy, false))?;
        let input = self.read(path)?;
        let size = input.reader.file_length() as u64;
        let length = ending.whole_length(input, size).context("cannot read it")?;
        if length == 0 {
            return self.caller.call(self.client.delete(path, false)).map(|_| Mended::Absent);
        }
        if length < size {
            self.cut(path, &copy, length).context("cannot cut off its torn tail")?;
        }
        Ok(Mended::Whole { cut: size - length })
    }

    fn rename(&self, from: &str, to: &str) -> Result<bool> {
        match self.caller.call(self.client.rename(from, to, false)) {
            Err(error) if matches!(cause(&error), Some(HdfsError::AlreadyExists(_))) => Ok(false),
            Err(error) if !is_absent(&error) => {
                Err(error.context(format!("cannot rename it to {to}")))
            }
            _ => Ok(true),
        }
    }
}

impl Cluster for Hadoop {
    fn read_schema(&self, url: &str) -> io::Result<Vec<u8>> {
        let (_, authority, path) = super::split(url);
        if !authority.is_empty() && authority != self.authority {
            return Err(io::Error::new(ErrorKind::InvalidData, format!("it is not on {self:?}")));
        }
        let input = self.read(path).map_err(|error| {
            let kind = if is_absent(&error) { ErrorKind::NotFound } else { ErrorKind::Other };
            io::Error::new(kind, error)
        })?;
        let mut bytes = Vec::new();
        input.take(MAX_SCHEMA_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
    }
}

struct Writing {
    writer: FileWriter,
    length: u64,
    block_bytes: u64,
    caller: Caller,
}

impl Output for Writing {
    fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        let Self { writer, length, block_bytes, caller } = self;
        let write = async {
            // A sync covers only the last block, so each gets one as it fills.
            while !bytes.is_empty() {
                let room = *block_bytes - *length % *block_bytes;
                let piece;
                (piece, bytes) = bytes.split_at(room.min(bytes.len() as u64) as usize);
                *length += writer.write_bytes(Bytes::copy_from_slice(piece)).await? as u64;
                writer.hsync().await?;
            }
            Ok(())
        };
        caller.call(write).context("cannot write it")
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        self.caller.call(self.writer.close()).context("cannot close it")
    }
}

struct Reading<'a> {
    reader: FileReader,
    at: u64,
    caller: &'a Caller,
}

impl Read for Reading<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.file_length().saturating_sub(self.at as usize).min(buffer.len());
        if length == 0 {
            return Ok(0);
        }
        let bytes = self.caller.call(self.reader.read_range(self.at as usize, length));
        let bytes = bytes.map_err(io::Error::other)?;
        if bytes.len() != length {
            return Err(io::Error::other(format!("a part is missing after byte {}", self.at)));
        }
        buffer[..length].copy_from_slice(&bytes);
        self.at += length as u64;
        Ok(length)
    }
}

impl Seek for Reading<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
            SeekFrom::End(by) => (self.reader.file_length() as u64).checked_add_signed(by),
        };
        self.at = at.ok_or(ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}
