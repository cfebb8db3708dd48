//! Emails, phones, IBANs, IP addresses and URLs, each in one canonical spelling.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use iban::{Iban, IbanLike};
use linkify::{LinkFinder, LinkKind};
use phonenumber::Mode;
use quire_model::names::{shown, suggestion};
use quire_model::{Result, error};
use regex::Regex;
use url::Url;

/// A longer value is passed over. It must fit a key index.
const MAX_VALUE_BYTES: usize = 2 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Email,
    Phone,
    Iban,
    Ip,
    Url,
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is fixed")
}

static PHONE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\+[ (]?[0-9](?:[ \u{a0}\u{202f}.()/\-\u{2010}-\u{2013}]{0,3}[0-9]){6,19}"));
/// What an email address does not run into, though its grammar would allow it: a URL's login, an image's scale, the
/// punctuation of logs and URLs, and scripts that put no space beside a word.
static NO_EMAIL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"://[^\s/@]*@|@[0-9.]+x\.(?:png|jpe?g|gif|svg|webp|avif)\b|[=?/&|{}]",
        r"|[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\u{3000}-\u{30ff}\u{ff00}-\u{ffef}]+",
    ))
});
static IBAN_START: LazyLock<Regex> = LazyLock::new(|| pattern("[A-Za-z]{2}[0-9]{2}"));
static IP: LazyLock<Regex> = LazyLock::new(|| pattern("[0-9A-Fa-f:.]*[:.][0-9A-Fa-f:.]*"));

fn is_in_word(before: &str) -> bool {
    before.ends_with(|last: char| last.is_ascii_alphanumeric())
}

/// What the longest valid start of a candidate stands for. It may end only where a group of letters and digits does,
/// since a number or a word often follows with just a space between.
fn longest(candidate: &str, after: &str, canonical: impl Fn(&str) -> Option<String>) -> Option<String> {
    let ends_group = |end: &usize| {
        let next = candidate[*end..].chars().chain(after.chars()).next();
        is_in_word(&candidate[..*end]) && !next.is_some_and(|next| next.is_ascii_alphanumeric())
    };
    let ends = (1..=candidate.len()).rev().filter(|end| candidate.is_char_boundary(*end));
    ends.filter(ends_group).find_map(|end| canonical(&candidate[..end]))
}

fn phone(written: &str) -> Option<String> {
    // In +44 (0)20, the 0 is dialled only within the country.
    let digits = String::from_iter(written.replace("(0)", "").chars().filter(char::is_ascii_digit));
    let number = (7..=16).contains(&digits.len()).then(|| phonenumber::parse(None, format!("+{digits}")).ok())??;
    number.is_valid().then(|| number.format().mode(Mode::E164).to_string())
}

fn iban(written: &str) -> Option<String> {
    let plain = String::from_iter(written.chars().filter(char::is_ascii_alphanumeric)).to_uppercase();
    Some(plain.parse::<Iban>().ok()?.electronic_str().into())
}

fn ip(written: &str) -> Option<String> {
    let address =
        |text: &str| text.parse().or_else(|_| text.parse::<SocketAddr>().map(|with_port| with_port.ip())).ok();
    let address: IpAddr = [written, written.trim_end_matches(['.', ':']), written.trim_matches(['.', ':'])]
        .into_iter()
        .find_map(address)?;
    // Without a digit, it is more likely a path in a program, such as `add::bee`.
    written.contains(|next: char| next.is_ascii_digit()).then(|| address.to_canonical().to_string())
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Email, Self::Phone, Self::Iban, Self::Ip, Self::Url];

    pub fn word(self) -> &'static str {
        ["email", "phone", "iban", "ip", "url"][self as usize]
    }

    pub fn named(word: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|kind| kind.word().eq_ignore_ascii_case(word)).ok_or_else(|| {
            let hint = suggestion(word, Self::ALL.map(Self::word));
            error!(BadParameter, "{} is not one of email, phone, iban, ip and url{hint}", shown(word))
        })
    }

    /// How much its check proves: a checksum more than a numbering plan, and that more than a shape.
    pub fn confidence(self) -> f64 {
        match self {
            Self::Iban => 1.0,
            Self::Email | Self::Phone | Self::Url => 0.95,
            Self::Ip => 0.8,
        }
    }

    /// The distinct values in a text.
    pub fn find(self, text: &str) -> BTreeSet<String> {
        let links = |kind, text| LinkFinder::new().kinds(&[kind]).links(text).map(|link| link.as_str());
        let starts = |pattern: &'static Regex| pattern.find_iter(text).filter(|at| !is_in_word(&text[..at.start()]));
        let mut found: BTreeSet<String> = match self {
            Self::Email => {
                let emails = NO_EMAIL.split(text).flat_map(|piece| links(LinkKind::Email, piece));
                emails.map(|email| email.trim_start_matches(['\'', '`', '*']).to_lowercase()).collect()
            }
            Self::Url => links(LinkKind::Url, text).filter_map(|url| Some(Url::parse(url).ok()?.into())).collect(),
            Self::Phone => starts(&PHONE).filter_map(|at| longest(at.as_str(), &text[at.end()..], phone)).collect(),
            Self::Iban => {
                // The longest has 34 characters, in groups of four.
                const MOST: usize = 43;
                let is_part = |next: &char| next.is_ascii_alphanumeric() || [' ', '-', '\u{a0}'].contains(next);
                let at_start = |at: regex::Match| {
                    let rest = &text[at.start()..];
                    let (candidate, after) =
                        rest.split_at(rest.chars().take(MOST).take_while(is_part).map(char::len_utf8).sum());
                    longest(candidate, after, iban)
                };
                starts(&IBAN_START).filter_map(at_start).collect()
            }
            Self::Ip => {
                let stands_alone = |at: &regex::Match| {
                    let is_joined = |edge: Option<char>, other: Option<char>| {
                        [edge, other].iter().all(|one| one.is_some_and(|one| one.is_ascii_alphanumeric()))
                    };
                    !is_joined(at.as_str().chars().next(), text[..at.start()].chars().next_back())
                        && !is_joined(at.as_str().chars().next_back(), text[at.end()..].chars().next())
                };
                IP.find_iter(text).filter(stands_alone).filter_map(|at| ip(at.as_str())).collect()
            }
        };
        found.retain(|value| value.len() <= MAX_VALUE_BYTES);
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_has_one_spelling_and_a_near_miss_is_no_value() {
        let cases: [(Kind, &str, &[&str]); 12] = [
            (
                Kind::Email,
                "To 'Mara@Example.com', <mara@example.com>. Or é@example.org.",
                &["mara@example.com", "é@example.org"],
            ),
            (
                Kind::Email,
                "to=a@example.com https://example.com/x?m=b@example.com&n=1 連絡はc+d@example.jpまで",
                &["a@example.com", "b@example.com", "c+d@example.jp"],
            ),
            (Kind::Email, "@handle, a@b, name at example.com, logo@2x.png, postgres://u:pw@db.example.com/x", &[]),
            (Kind::Phone, "+44 20 7946 0958 12 times, or +44 (0)20-7946-0958.", &["+442079460958"]),
            (Kind::Phone, "(+1 (202) 555-0143), tel:+39 06 6988 4857", &["+12025550143", "+390669884857"]),
            (Kind::Phone, "020 7946 0958, +44 20 794, 1+442079460958, +999 1234 5678", &[]),
            (
                Kind::Iban,
                "AB12 gb82 west 1234 5698 7654 32 and DE89370400440532013000.",
                &["DE89370400440532013000", "GB82WEST12345698765432"],
            ),
            (Kind::Iban, "GB00WEST12345698765432, GB82WEST123456987654321, XGB82WEST12345698765432", &[]),
            (
                Kind::Ip,
                "ip:192.0.2.1, 192.0.2.2:80, [2001:DB8:0::1]:443 and ::ffff:192.0.2.3.",
                &["192.0.2.1", "192.0.2.2", "192.0.2.3", "2001:db8::1"],
            ),
            (Kind::Ip, "1.2.3.4.5, v1.2.3.4, 256.1.1.1, 12:30:45, add::bee", &[]),
            (
                Kind::Url,
                "See (HTTPS://Example.com:443/A?b=1), http://example.com.",
                &["http://example.com/", "https://example.com/A?b=1"],
            ),
            (Kind::Url, "example.com/a", &[]),
        ];
        for (kind, text, expected) in cases {
            assert_eq!(Vec::from_iter(kind.find(text)), expected, "{text}");
            expected.iter().for_each(|value| assert_eq!(Vec::from_iter(kind.find(value)), [*value]));
        }
    }
}
