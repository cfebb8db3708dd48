//! What a user types to search: words, and phrases in double quotes. Any text is one.

use std::collections::HashMap;

use super::Analyzer;

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Query {
    /// Distinct.
    pub terms: Vec<String>,
    /// A word or a phrase each, as places in `terms` with their positions. A stop word leaves a gap.
    pub clauses: Vec<Vec<(usize, u32)>>,
}

impl Query {
    pub fn parse(analyzer: &Analyzer, text: &str) -> Self {
        let (mut query, mut places) = (Self::default(), HashMap::new());
        let pieces: Vec<_> = text.split(['"', '“', '”']).collect();
        for (number, piece) in pieces.iter().enumerate() {
            let (mut words, mut position) = (Vec::new(), 0);
            Analyzer::each_token(piece, |_, token| {
                if let Some(term) = analyzer.term(token) {
                    let place = *places.entry(term).or_insert_with_key(|term| {
                        query.terms.push(term.to_string());
                        query.terms.len() - 1
                    });
                    words.push((place, position));
                }
                position += 1;
            });
            // A quote that is never closed is punctuation.
            if number % 2 == 1 && number + 1 < pieces.len() {
                query.clauses.extend((!words.is_empty()).then_some(words));
            } else {
                query.clauses.extend(words.into_iter().map(|(place, _)| vec![(place, 0)]));
            }
        }
        query.clauses.sort_unstable();
        query.clauses.dedup();
        query
    }

    pub fn has_phrase(&self) -> bool {
        self.clauses.iter().any(|clause| clause.len() > 1)
    }
}
