//! Passwords are kept only as SCRAM-SHA-256 verifiers.

use hmac::{Hmac, KeyInit, Mac};
use quire_proto::Verifier;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// PostgreSQL's default, and the least that RFC 7677 advises.
const ITERATIONS: u32 = 4096;

/// A new random secret of 128 bits, as text.
pub fn secret() -> String {
    format!("{:032x}", rand::random::<u128>())
}

pub fn verifier(password: &str) -> Verifier {
    derive(password, &rand::random::<[u8; 16]>(), ITERATIONS)
}

/// Takes as long for an unknown user as for a wrong password.
pub fn matches(user: Option<&Verifier>, password: &str) -> bool {
    let (salt, iterations) = user.map_or((&[][..], ITERATIONS), |user| (&user.salt[..], user.iterations));
    let offered = derive(password, salt, iterations);
    user.is_some_and(|user| user.stored_key.ct_eq(&offered.stored_key).into())
}

/// Stands for a user who has no password. Its salt is the same at each try, as a real one is, and no proof fits it.
pub fn decoy(secret: &[u8], user: &str) -> Verifier {
    let salt = signed(secret, &[b"decoy ", user.as_bytes()].concat())[..16].to_vec().into();
    Verifier { salt, iterations: ITERATIONS, ..Verifier::default() }
}

/// Whether a SCRAM client that sent this proof, after these messages, knows the password.
pub fn is_proved(user: &Verifier, messages: &str, proof: &[u8]) -> bool {
    let signature = signed(&user.stored_key, messages.as_bytes());
    let client_key = Vec::from_iter(proof.iter().zip(&signature).map(|(a, b)| a ^ b));
    proof.len() == signature.len() && user.stored_key.ct_eq(&Sha256::digest(client_key)).into()
}

/// Shows that client that the server has the verifier.
pub fn server_signature(user: &Verifier, messages: &str) -> Vec<u8> {
    signed(&user.server_key, messages.as_bytes())
}

fn signed(key: &[u8], message: &[u8]) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    mac.chain_update(message).finalize().into_bytes().to_vec()
}

fn derive(password: &str, salt: &[u8], iterations: u32) -> Verifier {
    // As in PostgreSQL and its clients, a password that SASLprep refuses is taken as it is.
    let password = stringprep::saslprep(password).unwrap_or(password.into());
    let salted = pbkdf2::pbkdf2_hmac_array::<Sha256, 32>(password.as_bytes(), salt, iterations);
    let key = |label: &[u8]| signed(&salted, label);
    Verifier {
        salt: salt.to_vec().into(),
        iterations,
        stored_key: Sha256::digest(key(b"Client Key")).to_vec().into(),
        server_key: key(b"Server Key").into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_right_password_of_a_known_user_matches() {
        let user = verifier("right");
        assert!(matches(Some(&user), "right"));
        assert!(!matches(Some(&user), "wrong"));
        assert!(!matches(None, "right"));
    }
}
