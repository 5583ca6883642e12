//! AES-256-GCM for frames. Each frame has a key of its own, made from a random salt, so no reuse of
//! a file, restart or restored snapshot can repeat a nonce under one key.

use std::io;

use bytes::Bytes;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hmac;

use crate::task::Scheduler;

/// The key's ID and the salt.
const PREFIX: usize = 24;

/// A frame's flags for its packing, and its record count. The tag covers them.
type Covered = (u16, u32);

#[derive(Clone)]
pub(super) struct Key {
    /// Tells a wrong key from a changed frame.
    pub id: [u8; 8],
    master: hmac::Key,
}

/// The ID of the key that a sealed payload needs.
pub(super) fn key_id(sealed: &[u8]) -> Option<[u8; 8]> {
    sealed.get(..PREFIX)?.first_chunk().copied()
}

impl Key {
    pub(super) fn new(key: &[u8; 32]) -> Self {
        let master = hmac::Key::new(hmac::HMAC_SHA256, key);
        let mut id = [0; 8];
        id.copy_from_slice(&hmac::sign(&master, b"key id").as_ref()[..8]);
        Self { id, master }
    }

    fn for_frame(
        &self,
        salt: &[u8],
        (flags, count): Covered,
    ) -> (LessSafeKey, Nonce, Aad<[u8; 6]>) {
        let key = UnboundKey::new(&AES_256_GCM, hmac::sign(&self.master, salt).as_ref());
        let ([a, b], [c, d, e, f]) = (flags.to_le_bytes(), count.to_le_bytes());
        let key = LessSafeKey::new(key.expect("SHA-256 gives 32 bytes"));
        (key, Nonce::assume_unique_for_key([0; 12]), Aad::from([a, b, c, d, e, f]))
    }

    pub(super) fn seal(
        &self,
        plain: &[u8],
        covered: Covered,
        scheduler: &Scheduler,
    ) -> io::Result<Bytes> {
        let mut sealed = Vec::with_capacity(PREFIX + plain.len() + AES_256_GCM.tag_len());
        sealed.extend(
            [self.id, scheduler.random()?.to_le_bytes(), scheduler.random()?.to_le_bytes()]
                .as_flattened(),
        );
        sealed.extend_from_slice(plain);
        let (key, nonce, aad) = self.for_frame(&sealed[8..PREFIX], covered);
        let tag = key.seal_in_place_separate_tag(nonce, aad, &mut sealed[PREFIX..]);
        sealed.extend_from_slice(tag.map_err(|_| io::ErrorKind::FileTooLarge)?.as_ref());
        Ok(sealed.into())
    }

    /// `None` if the payload or what it covers was changed.
    pub(super) fn open(&self, sealed: &[u8], covered: Covered) -> Option<Bytes> {
        let (prefix, rest) = sealed.split_at_checked(PREFIX)?;
        let ((key, nonce, aad), mut plain) = (self.for_frame(&prefix[8..], covered), rest.to_vec());
        let length = key.open_in_place(nonce, aad, &mut plain).ok()?.len();
        plain.truncate(length);
        Some(plain.into())
    }
}
