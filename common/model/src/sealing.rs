//! Encrypts the secrets that the catalog must be able to give back, under the cluster's secret.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};

use crate::{Result, error};

pub struct Sealer(LessSafeKey);

impl Sealer {
    /// A node with no secret gives an empty one. What it seals can then be opened by anyone who knows how.
    pub fn new(cluster_secret: &str) -> Self {
        let secret = Salt::new(HKDF_SHA256, b"quire sealing 1").extract(cluster_secret.as_bytes());
        let key = secret.expand(&[], &CHACHA20_POLY1305).expect("one key is within what HKDF can make");
        Self(LessSafeKey::new(UnboundKey::from(key)))
    }

    /// A random nonce, the encrypted text, and its tag.
    pub fn seal(&self, text: &str) -> Result<Vec<u8>> {
        let (nonce, mut sealed) = (rand::random::<[u8; NONCE_LEN]>(), Vec::from(text));
        let made = self.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed);
        made.map(|()| [&nonce[..], &sealed].concat()).map_err(|_| error!(Internal, "a secret cannot be sealed"))
    }

    /// Also opens what the node sealed before it had a secret.
    pub fn open(&self, sealed: &[u8]) -> Result<String> {
        let open = |Self(key): &Self| {
            let (nonce, rest) = sealed.split_first_chunk()?;
            let mut rest = rest.to_vec();
            let text = key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut rest).ok()?;
            String::from_utf8(text.into()).ok()
        };
        let text = open(self).or_else(|| open(&Self::new("")));
        text.ok_or_else(|| {
            error!(BadParameter, "its secrets were sealed under another --cluster-secret; define it again")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_secret_opens_a_text_unless_there_was_none() {
        let sealed = Sealer::new("one").seal("hunter2").unwrap();
        assert!(!sealed.windows(7).any(|piece| piece == b"hunter2"));
        assert_eq!(Sealer::new("one").open(&sealed).unwrap(), "hunter2");
        assert!(Sealer::new("two").open(&sealed).is_err() && Sealer::new("").open(&sealed).is_err());
        assert!(Sealer::new("one").open(&sealed[..5]).is_err());
        assert_eq!(Sealer::new("one").open(&Sealer::new("").seal("early").unwrap()).unwrap(), "early");
    }
}
