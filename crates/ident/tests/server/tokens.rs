//! Tokens, and their key on disk.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use podwire_ident::Tokens;
use podwire_model::{Identity, Kind};
use serde_json::json;

use crate::{pod, token};

/// The value is that of `openssl mac SIPHASH`, with a size of 8, written in the token's digits.
#[test]
fn a_token_never_changes() {
    assert_eq!(token(&pod("shop", "cart")), "gzzl92f0y5");
    let again = json!({"kind": "pod", "namespace": "shop", "name": "cart", "uid": "u2", "container": "b"});
    assert_eq!(token(&again), token(&pod("shop", "cart")));
}

#[test]
fn different_owners_get_different_tokens_of_the_same_form() {
    let mut owners = vec![pod("ab", "c"), pod("a", "bc"), pod("", "a"), json!({"kind": "unit", "name": "a"})];
    owners.extend((0..100).map(|number| json!({"kind": "pod", "uid": number.to_string()})));
    let tokens: HashSet<_> = owners.iter().map(token).collect();
    assert_eq!(tokens.len(), owners.len());
    assert!(tokens.iter().all(|token| Tokens::parse(token).as_ref() == Ok(token)));
}

#[test]
fn a_pasted_token_is_tidied() {
    for pasted in [" K3V9X0QM2A\r\n", "~k3v9x0qm2a", "“k3v9x0qm2a”", "ada!~k3v9x0qm2a@192.0.2.11"] {
        assert_eq!(Tokens::parse(pasted).as_deref(), Ok("k3v9x0qm2a"));
    }
    for wrong in ["", "k3v9x0qm2", "k3v9x0qm2ab", "33v9x0qm2a", "k3v9-0qm2a", "k3v9x0qmé"] {
        assert!(Tokens::parse(wrong).unwrap_err().to_string().contains("such as k3v9x0qm2a"));
    }
}

#[test]
fn the_key_is_private_made_once_and_never_replaced() {
    let (folder, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (key, owner) = (folder.path().join("ident.key"), Identity::named(Kind::Unit, "ssh.service"));
    assert!(Tokens::open(&folder).err().unwrap().to_string().contains("--ident-listen"));

    let token = Tokens::open_or_create(&folder).unwrap().of(&owner);
    assert_eq!(fs::metadata(&key).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(Tokens::open_or_create(&folder).unwrap().of(&owner), token);
    assert_ne!(Tokens::open_or_create(&other).unwrap().of(&owner), token);

    fs::write(&key, "short").unwrap();
    assert!(Tokens::open_or_create(&folder).err().unwrap().to_string().contains("16 bytes"));
    assert_eq!(fs::read(&key).unwrap(), b"short");
}

#[test]
fn a_bare_key_gains_a_checksum_and_no_flipped_bit_then_changes_a_token() {
    let folder = tempfile::tempdir().unwrap();
    let (key, owner) = (folder.path().join("ident.key"), Identity::named(Kind::Unit, "ssh.service"));
    fs::write(&key, "0123456789abcdef").unwrap();
    let token = Tokens::open(&folder).unwrap().of(&owner);
    Tokens::open_or_create(&folder).unwrap();
    assert_eq!(Tokens::open(&folder).unwrap().of(&owner), token);

    let sound = fs::read(&key).unwrap();
    for bit in 0..sound.len() * 8 {
        let mut flipped = sound.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        fs::write(&key, flipped).unwrap();
        assert!(Tokens::open_or_create(&folder).err().unwrap().to_string().contains("damaged"));
    }
}
