//! Tests of hdfs.
