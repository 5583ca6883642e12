//! The sinks that write files: `hdfs`, and the serializers that it shares with `file_roll`.

mod serializers;
