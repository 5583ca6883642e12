//! Flume's `hdfs` sink, on HDFS, S3 and local disks.

use crate::{Kind, SinkSetup};

pub(super) fn kinds() -> Vec<Kind<SinkSetup>> {
    vec![]
}
