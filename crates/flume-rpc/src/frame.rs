//! Framing. A Thrift frame is a length and its bytes. An Avro frame is a serial, a count, and that
//! many such pieces, which are joined: this is Netty's framing, not the Avro specification's.

use crate::Error;

#[derive(Clone, Copy, Debug)]
enum Expect {
    Serial,
    Count,
    Length,
    Bytes(usize),
}

#[derive(Debug)]
pub(crate) struct Frames {
    avro: bool,
    limit: usize,
    expect: Expect,
    /// The start of a four-byte number that was split.
    word: Vec<u8>,
    serial: u32,
    pieces_left: usize,
    /// All that the frame has taken, its own numbers included.
    consumed: usize,
    message: Vec<u8>,
}

impl Frames {
    pub(crate) fn new(avro: bool, limit: usize) -> Self {
        let expect = if avro { Expect::Serial } else { Expect::Length };
        Self {
            avro,
            limit,
            expect,
            word: Vec::new(),
            serial: 0,
            pieces_left: 1,
            consumed: 0,
            message: Vec::new(),
        }
    }

    pub(crate) fn pending_bytes(&self) -> usize {
        self.consumed
    }

    fn consume<'a>(&mut self, input: &mut &'a [u8], most: usize) -> &'a [u8] {
        let taken;
        (taken, *input) = input.split_at(most.min(input.len()));
        self.consumed += taken.len();
        taken
    }

    fn within_limit(&self, more: usize) -> Result<(), Error> {
        let too_large = Error::TooLarge { what: "a message", limit: self.limit, unit: "bytes" };
        if self.consumed.saturating_add(more) > self.limit { Err(too_large) } else { Ok(()) }
    }

    /// The next whole message, with its serial if it is Avro's.
    pub(crate) fn next(&mut self, input: &mut &[u8]) -> Result<Option<(u32, Vec<u8>)>, Error> {
        loop {
            match self.expect {
                Expect::Bytes(0) if self.pieces_left == 1 => {
                    let whole = std::mem::replace(self, Self::new(self.avro, self.limit));
                    return Ok(Some((whole.serial, whole.message)));
                }
                Expect::Bytes(0) => {
                    (self.pieces_left, self.expect) = (self.pieces_left - 1, Expect::Length)
                }
                _ if input.is_empty() => return Ok(None),
                Expect::Bytes(left) => {
                    let bytes = self.consume(input, left);
                    self.message.extend_from_slice(bytes);
                    self.expect = Expect::Bytes(left - bytes.len());
                }
                _ => {
                    let bytes = self.consume(input, 4 - self.word.len());
                    self.word.extend_from_slice(bytes);
                    if let Some(&word) = self.word.first_chunk() {
                        self.word.clear();
                        self.expect = self.after(u32::from_be_bytes(word))?;
                    }
                }
            }
        }
    }

    fn after(&mut self, number: u32) -> Result<Expect, Error> {
        match self.expect {
            Expect::Serial => {
                self.serial = number;
                Ok(Expect::Count)
            }
            Expect::Count if number == 0 => {
                Err(Error::Malformed { expected: "a frame with content", offset: 4 })
            }
            Expect::Count => {
                self.pieces_left = number as usize;
                self.within_limit(self.pieces_left.saturating_mul(4)).map(|()| Expect::Length)
            }
            _ => self.within_limit(number as usize).map(|()| Expect::Bytes(number as usize)),
        }
    }
}

/// Appends what `write` appends, after its length.
pub(crate) fn write_piece(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    write(out);
    // A length that does not fit is one that every server refuses.
    let length = u32::try_from(out.len() - start - 4).unwrap_or(u32::MAX);
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}
