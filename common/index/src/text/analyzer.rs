//! Turns text into terms.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashSet;
use std::sync::Arc;

use quire_model::names::{shown, suggestion};
use quire_model::{Result, error, refuse};
use rust_stemmers::{Algorithm, Stemmer};
use sha2::{Digest, Sha256};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;
use unicode_segmentation::UnicodeSegmentation;

/// A longer token stands for itself by its hash, and is not stemmed.
const MAX_TERM_BYTES: usize = 128;
const MAX_FILTERS: usize = 16;
const DEFAULT_FILTER: &str = "lowercase";
const FILTERS: [&str; 4] = ["lowercase", "ascii", "stemmer", "stopwords"];

/// Each with the code of its stop words.
const LANGUAGES: [(&str, &str, Algorithm); 17] = [
    ("arabic", "ar", Algorithm::Arabic),
    ("danish", "da", Algorithm::Danish),
    ("dutch", "nl", Algorithm::Dutch),
    ("english", "en", Algorithm::English),
    ("finnish", "fi", Algorithm::Finnish),
    ("french", "fr", Algorithm::French),
    ("german", "de", Algorithm::German),
    ("greek", "el", Algorithm::Greek),
    ("hungarian", "hu", Algorithm::Hungarian),
    ("italian", "it", Algorithm::Italian),
    ("norwegian", "no", Algorithm::Norwegian),
    ("portuguese", "pt", Algorithm::Portuguese),
    ("romanian", "ro", Algorithm::Romanian),
    ("russian", "ru", Algorithm::Russian),
    ("spanish", "es", Algorithm::Spanish),
    ("swedish", "sv", Algorithm::Swedish),
    ("turkish", "tr", Algorithm::Turkish),
];

enum Filter {
    Lowercase,
    Ascii,
    Stem(Stemmer),
    Stop(HashSet<String>),
}

pub struct Analyzer {
    filters: Vec<Filter>,
    /// Differs if the terms may: with the filters, their stop words, or the version of Unicode.
    pub fingerprint: String,
}

impl Default for Analyzer {
    fn default() -> Self {
        Self::new(&[DEFAULT_FILTER.into()]).expect("the filter exists")
    }
}

impl Analyzer {
    /// Each thread keeps its last, since every search asks for one, and stop words take long to make.
    pub fn of_field(field: &arrow::datatypes::Field) -> Result<Arc<Self>> {
        thread_local!(static LAST: Cell<Option<(String, Arc<Analyzer>)>> = const { Cell::new(None) });
        let filters = field.metadata().get(quire_model::Field::FILTERS_KEY).map_or(DEFAULT_FILTER, String::as_str);
        let (filters, analyzer) = match LAST.take().filter(|(known, _)| known == filters) {
            Some(last) => last,
            None => (filters.into(), Self::new(&Vec::from_iter(filters.split_whitespace().map(String::from)))?.into()),
        };
        LAST.set(Some((filters, analyzer.clone())));
        Ok(analyzer)
    }

    /// Each filter is a name, such as `ascii`, or a name and a language, such as `stemmer(english)`.
    pub fn new(written: &[String]) -> Result<Self> {
        if written.len() > MAX_FILTERS {
            refuse!(Limit, "an analyzer has at most {MAX_FILTERS} filters");
        }
        let versions =
            (char::UNICODE_VERSION, unicode_segmentation::UNICODE_VERSION, unicode_normalization::UNICODE_VERSION);
        let mut digest = Sha256::new_with_prefix(format!("{versions:?}{written:?}"));
        let mut analyzer = Self { filters: Vec::new(), fingerprint: String::new() };
        for filter in written {
            let (name, language) = filter.trim_end_matches(')').split_once('(').unwrap_or((filter, ""));
            let known = LANGUAGES.into_iter().find(|(known, ..)| *known == language).ok_or_else(|| {
                error!(BadParameter, "{name} takes one of {}", LANGUAGES.map(|(name, ..)| name).join(", "))
            });
            let filter = match (name, language) {
                ("lowercase", "") => Filter::Lowercase,
                ("ascii", "") => Filter::Ascii,
                ("lowercase" | "ascii", _) => refuse!(BadParameter, "{name} takes no language"),
                ("stemmer", _) => Filter::Stem(Stemmer::create(known?.2)),
                ("stopwords", _) => {
                    let words = stop_words::lookup(known?.1).unwrap_or_default();
                    digest.update(words.join(" "));
                    // They pass the earlier filters too, so that they are known in whatever form they arrive.
                    Filter::Stop(words.iter().filter_map(|word| analyzer.term(word)).map(Cow::into_owned).collect())
                }
                _ => refuse!(UnknownObject, "filter {} does not exist{}", shown(name), suggestion(name, FILTERS)),
            };
            analyzer.filters.push(filter);
        }
        analyzer.fingerprint = hex::encode(&digest.finalize()[..12]);
        Ok(analyzer)
    }

    /// Calls `found` with each token as it is written, and the byte at which it starts.
    pub(super) fn each_token<'a>(text: &'a str, mut found: impl FnMut(usize, &'a str)) {
        if text.is_ascii() {
            return text.unicode_word_indices().for_each(|(start, token)| found(start, token));
        }
        let is_word = |token: &str| {
            token.chars().any(char::is_alphanumeric) || (!token.is_ascii() && token.nfkc().any(char::is_alphanumeric))
        };
        text.split_word_bound_indices()
            .filter(|(_, token)| is_word(token))
            .for_each(|(start, token)| found(start, token));
    }

    /// `None` for a stop word.
    pub(super) fn term<'a>(&self, token: &'a str) -> Option<Cow<'a, str>> {
        let mut term: Cow<str> = if token.is_ascii() { token.into() } else { token.nfkc().collect() };
        for filter in &self.filters {
            // Stemmers and stop words know only the straight apostrophe.
            if matches!(filter, Filter::Stem(_) | Filter::Stop(_)) && term.contains('’') {
                term = term.replace('’', "'").into();
            }
            match filter {
                Filter::Lowercase if !term.is_ascii() || term.bytes().any(|byte| byte.is_ascii_uppercase()) => {
                    term = term.to_lowercase().into()
                }
                Filter::Ascii if !term.is_ascii() => term = without_accents(&term).into(),
                Filter::Stem(stemmer) if term.len() <= MAX_TERM_BYTES => term = stemmer.stem(&term).into_owned().into(),
                Filter::Stop(words) if words.contains(term.as_ref()) => return None,
                _ => {}
            }
        }
        // No token starts with a space.
        Some(if term.len() > MAX_TERM_BYTES {
            format!(" {}", hex::encode(Sha256::digest(term.as_bytes()))).into()
        } else {
            term
        })
    }
}

/// Latin letters and apostrophes become ASCII. Other scripts stay as they are.
fn without_accents(term: &str) -> String {
    let mut plain = String::new();
    for c in term.chars() {
        match c {
            '\u{c0}'..='\u{24f}' | '\u{1e00}'..='\u{1eff}' | '\u{2019}' => plain.extend(deunicode::deunicode_char(c)),
            _ if is_combining_mark(c) && plain.ends_with(|last: char| last.is_ascii()) => {}
            _ => plain.push(c),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    fn terms(filters: &str, text: &str) -> String {
        let (analyzer, mut terms) =
            (Analyzer::new(&Vec::from_iter(filters.split(' ').map(String::from))).unwrap(), Vec::new());
        Analyzer::each_token(text, |_, token| terms.extend(analyzer.term(token)));
        terms.join("|")
    }

    /// Stored indexes hold these terms. If a library changes one, the fingerprint must change too.
    #[test]
    fn the_terms_of_a_text_are_fixed() {
        assert_eq!(
            terms("lowercase", "Cafe\u{301} ﬁn, don't 3.14 — 机器 Москва ™"),
            "café|fin|don't|3.14|机|器|москва|tm"
        );
        assert_eq!(terms("lowercase ascii", "Ærø Straße Łódź don’t йод"), "aero|strasse|lodz|don't|йод");
        assert_eq!(terms("lowercase stemmer(english) stopwords(english)", "The pony’s only running"), "poni|run");
        assert_eq!(terms("ascii stopwords(french)", "Paris été hiver"), "Paris|hiver");
        assert_ne!(terms("lowercase", &"a".repeat(9000)), terms("lowercase", &"a".repeat(9001)));
    }

    #[test]
    fn every_language_has_stop_words() {
        assert!(LANGUAGES.iter().all(|(_, code, _)| stop_words::lookup(code).is_some_and(|words| !words.is_empty())));
    }
}
