//! Reading a whole message, and the variable-length integers that both protocols use.

use crate::Error;

pub(crate) struct Input<'a> {
    rest: &'a [u8],
    length: usize,
}

impl<'a> Input<'a> {
    pub(crate) fn new(message: &'a [u8]) -> Self {
        Self { rest: message, length: message.len() }
    }

    pub(crate) fn remaining(&self) -> usize {
        self.rest.len()
    }

    pub(crate) fn expected(&self, expected: &'static str) -> Error {
        Error::Malformed { expected, offset: self.length - self.rest.len() }
    }

    /// Takes a length as it was sent, so that a negative or huge one is refused here.
    #[inline]
    pub(crate) fn bytes(&mut self, length: impl TryInto<usize>) -> Result<&'a [u8], Error> {
        let bytes = length.try_into().ok().and_then(|length| self.rest.split_off(..length));
        bytes.ok_or_else(|| self.expected("a length that the message holds"))
    }

    #[inline]
    pub(crate) fn byte(&mut self) -> Result<u8, Error> {
        self.rest.split_off_first().copied().ok_or_else(|| self.expected("more bytes"))
    }

    pub(crate) fn big_endian(&mut self, width: usize) -> Result<u32, Error> {
        Ok(self.bytes(width)?.iter().fold(0, |number, &byte| number << 8 | u32::from(byte)))
    }

    #[inline]
    pub(crate) fn varint(&mut self) -> Result<u64, Error> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(self.expected("a number of at most 64 bits"))
    }

    #[inline]
    pub(crate) fn zigzag(&mut self) -> Result<i64, Error> {
        self.varint().map(|number| (number >> 1) as i64 ^ -((number & 1) as i64))
    }

    pub(crate) fn end(&self) -> Result<(), Error> {
        if self.rest.is_empty() { Ok(()) } else { Err(self.expected("the end of the message")) }
    }
}

#[inline]
pub(crate) fn write_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// A peer's text, short enough for a log.
pub(crate) fn excerpt(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(1000)]).into_owned()
}
