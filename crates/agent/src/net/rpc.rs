//! The keys on which an RPC source and its sink must agree.

use flume_rpc::Protocol;

use crate::Settings;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Wire {
    pub protocol: Protocol,
    pub deflate: bool,
}

impl Wire {
    pub(crate) fn avro(settings: &mut Settings) -> Self {
        let deflate = settings
            .key("compression-type", "`deflate` compresses the connection. Both ends must set it.")
            .one_of(&[("none", false), ("deflate", true)]);
        super::refuse_tls(settings, "ssl");
        Self { protocol: Protocol::Avro, deflate }
    }

    pub(crate) fn thrift(settings: &mut Settings) -> Self {
        let protocol = settings
            .key("protocol", "`compact` or `binary`. Both ends must agree.")
            .one_of(&[("compact", Protocol::ThriftCompact), ("binary", Protocol::ThriftBinary)]);
        super::refuse_tls(settings, "ssl");
        settings.refuse("kerberos", "Penstock has no Kerberos.");
        Self { protocol, deflate: false }
    }
}
