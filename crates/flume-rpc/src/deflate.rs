//! `compression-type = deflate`: each direction of a connection is one zlib stream.

use std::io::Write;

use flate2::write::ZlibEncoder;
use flate2::{Compression, Decompress, FlushDecompress, Status};

use crate::Error;

/// The most that one step inflates, so that a small input cannot take much memory at once.
const STEP_BYTES: usize = 64 << 10;

/// Compresses one direction of a connection.
#[derive(Debug)]
pub(crate) struct Deflater(Mode);

#[derive(Debug)]
enum Mode {
    /// A compressor takes some 300 KiB, which a server's short replies do not repay.
    Stored {
        started: bool,
    },
    Compressed(Box<ZlibEncoder<Vec<u8>>>),
}

impl Deflater {
    /// Starts a stream at a level from 0 to 9. Level 0 keeps no state.
    pub(crate) fn new(level: u32) -> Self {
        Self(match level {
            0 => Mode::Stored { started: false },
            _ => Mode::Compressed(Box::new(ZlibEncoder::new(
                Vec::new(),
                Compression::new(level.min(9)),
            ))),
        })
    }

    /// The stream's next bytes, flushed so that the peer can read all of `plain` at once.
    pub(crate) fn deflate(&mut self, plain: &[u8]) -> Vec<u8> {
        match &mut self.0 {
            Mode::Compressed(encoder) => {
                encoder
                    .write_all(plain)
                    .and_then(|()| encoder.flush())
                    .expect("a Vec takes every write");
                std::mem::take(encoder.get_mut())
            }
            Mode::Stored { started } => {
                let mut out =
                    if std::mem::replace(started, true) { Vec::new() } else { vec![0x78, 0x01] };
                // The empty block at the end is zlib's mark of a flush.
                for block in plain.chunks(u16::MAX.into()).chain([&[][..]]) {
                    let length = block.len() as u16;
                    out.push(0);
                    out.extend([length, !length].into_iter().flat_map(u16::to_le_bytes));
                    out.extend_from_slice(block);
                }
                out
            }
        }
    }
}

/// Decompresses one direction of a connection.
#[derive(Debug, Default)]
pub(crate) struct Inflater(Option<Decompress>);

impl Inflater {
    /// Consumes some of `input`, and gives up to 64 KiB of plain bytes. Call it until it gives
    /// none; all the input has then been consumed.
    ///
    /// # Errors
    /// If the stream is not zlib, or goes on after its end.
    pub(crate) fn inflate(&mut self, input: &mut &[u8]) -> Result<Vec<u8>, Error> {
        let stream = self.0.get_or_insert_with(|| Decompress::new(true));
        let mut plain = Vec::with_capacity(STEP_BYTES);
        loop {
            let before = stream.total_in();
            let status = stream
                .decompress_vec(input, &mut plain, FlushDecompress::None)
                .map_err(|_| Error::NotDeflated)?;
            let consumed = (stream.total_in() - before) as usize;
            *input = &input[consumed..];
            if !plain.is_empty() || input.is_empty() {
                return Ok(plain);
            }
            if consumed == 0 || status == Status::StreamEnd {
                return Err(Error::NotDeflated);
            }
        }
    }
}
