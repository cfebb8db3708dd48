//! Finds known names as whole words, in one pass over a text however many names there are.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::AhoCorasick;
use quire_model::{Result, error};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;
use unicode_segmentation::UnicodeSegmentation;

/// For a name whose letters have another case in the text, where it may be an ordinary word.
const IN_ANOTHER_CASE: f64 = 0.8;
/// A longer value is no name.
const MAX_NAME_BYTES: usize = 1 << 10;

pub struct Names {
    folded: AhoCorasick,
    /// For each pattern of `folded`, the names that fold to it: their places, and how they are written.
    bearers: Vec<Vec<(usize, String)>>,
}

/// Each word and each mark of punctuation, with one space before and after it.
fn spaced(text: &str) -> String {
    let (text, mut spaced) = (String::from_iter(text.nfkc()).replace('\u{2019}', "'"), String::from(" "));
    let is_letter = |next: char| next.is_alphanumeric() || next == '_' || is_combining_mark(next);
    // Unicode's words keep an apostrophe or a point inside them, as in "Lind's".
    for piece in text.split_word_bounds().flat_map(|word| word.split_inclusive(|next| !is_letter(next))) {
        let (word, mark) = piece.split_at(piece.trim_end_matches(|last| !is_letter(last)).len());
        [word, mark.trim()].into_iter().filter(|token| !token.is_empty()).for_each(|token| spaced.extend([token, " "]));
    }
    spaced
}

impl Names {
    /// A name with no letter and no digit is never found.
    pub fn new<'a>(names: impl Iterator<Item = Option<&'a str>>) -> Result<Self> {
        let mut bearers: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for (place, name) in names.enumerate() {
            if let Some(name) = name.filter(|name| name.len() <= MAX_NAME_BYTES && name.contains(char::is_alphanumeric))
            {
                let written = spaced(name);
                bearers.entry(written.to_lowercase()).or_default().push((place, written));
            }
        }
        let folded =
            AhoCorasick::new(bearers.keys()).map_err(|cause| error!(Limit, "there are too many names: {cause}"))?;
        Ok(Self { folded, bearers: bearers.into_values().collect() })
    }

    pub fn memory_bytes(&self) -> usize {
        self.folded.memory_usage() + self.bearers.iter().flatten().map(|(_, written)| 64 + written.len()).sum::<usize>()
    }

    /// By its place, each name in the text, with a confidence. A name inside a longer one counts too, so that no name
    /// changes what is found of another.
    pub fn find(&self, text: &str) -> BTreeMap<usize, f64> {
        let written = spaced(text);
        let (folded, mut found) = (written.to_lowercase(), BTreeMap::<usize, f64>::new());
        let spaces = |text: &str| Vec::from_iter(text.match_indices(' ').map(|(at, _)| at));
        // Folding can change the length of a word, and never their number.
        let places = std::cell::LazyCell::new(|| (spaces(&folded), spaces(&written)));
        let unfolded = |at: usize| places.1[places.0.partition_point(|space| *space < at)];
        let mut spellings = BTreeMap::<_, BTreeSet<_>>::new();
        for at in self.folded.find_overlapping_iter(&folded) {
            spellings.entry(at.pattern()).or_default().insert(&written[unfolded(at.start())..=unfolded(at.end() - 1)]);
        }
        for (pattern, spellings) in spellings {
            let confidence = |name: &str| if spellings.contains(name) { 1.0 } else { IN_ANOTHER_CASE };
            found.extend(self.bearers[pattern].iter().map(|(place, name)| (*place, confidence(name))));
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_found_as_whole_words_whatever_other_names_there_are() {
        let names =
            [Some("Mara Lind"), Some("Ara Lin"), None, Some("Lind"), Some(" - "), Some("Zoë O'Hara"), Some("王伟")];
        let names = Names::new(names.into_iter()).unwrap();
        let found = |text| Vec::from_iter(names.find(text));
        assert_eq!(found("İİ (Mara\n Lind's) - note"), [(0, 1.0), (3, 1.0)]);
        assert_eq!(found("MARA LIND, and Lind"), [(0, 0.8), (3, 1.0)]);
        assert_eq!(found("Mara Lindqvist; Mara, Linda; x_Lind"), []);
        assert_eq!(found("Zoe\u{308} O\u{2019}Hara 给王伟打电话"), [(5, 1.0), (6, 1.0)]);
    }
}
