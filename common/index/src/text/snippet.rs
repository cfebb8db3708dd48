//! Picks the passage of a text that best shows why it was found.

use std::collections::HashMap;

use super::{Analyzer, Query};

const WORDS: usize = 32;

fn escape(text: &str, html: &mut String) {
    for c in text.chars() {
        match c {
            '&' => html.push_str("&amp;"),
            '<' => html.push_str("&lt;"),
            '>' => html.push_str("&gt;"),
            '"' => html.push_str("&quot;"),
            '\'' => html.push_str("&#39;"),
            _ => html.push(c),
        }
    }
}

/// For any text, the passage with the most different terms of the query, as HTML with each of them in `<mark>`.
pub fn snippets<'a>(analyzer: &'a Analyzer, query: &'a Query) -> impl Fn(&str) -> String + 'a {
    let places: HashMap<_, _> = query.terms.iter().map(String::as_str).zip(0..).collect();
    move |text| {
        let mut words = Vec::new();
        Analyzer::each_token(text, |start, token| {
            words.push((
                start..start + token.len(),
                analyzer.term(token).and_then(|term| places.get(term.as_ref()).copied()),
            ));
        });
        let first = first_word(&Vec::from_iter(words.iter().map(|(_, term)| *term)));
        let (passage, is_last) = (&words[first..words.len().min(first + WORDS)], first + WORDS >= words.len());
        let (mut html, mut copied) =
            if first == 0 { (String::new(), 0) } else { ("… ".to_owned(), words[first].0.start) };
        for (word, _) in passage.iter().filter(|(_, term)| term.is_some()) {
            escape(&text[copied..word.start], &mut html);
            html.push_str("<mark>");
            escape(&text[word.clone()], &mut html);
            html.push_str("</mark>");
            copied = word.end;
        }
        escape(&text[copied..if is_last { text.len() } else { passage[WORDS - 1].0.end }], &mut html);
        html + if is_last { "" } else { " …" }
    }
}

/// Where the best passage starts, so that its hits are in the middle.
fn first_word(terms: &[Option<usize>]) -> usize {
    let hits: Vec<_> = terms.iter().enumerate().filter_map(|(word, term)| Some((word, (*term)?))).collect();
    let passages = (0..hits.len()).rev().map(|first| {
        let within = hits[first..].iter().take_while(|(word, _)| *word < hits[first].0 + WORDS).count();
        &hits[first..first + within]
    });
    let worth = |hits: &&[(usize, usize)]| {
        let is_new = |place: &usize| hits[..*place].iter().all(|(_, term)| *term != hits[*place].1);
        ((0..hits.len()).filter(is_new).count(), hits.len())
    };
    let Some(best) = passages.max_by_key(worth) else { return 0 };
    let (first, last) = (best[0].0, best[best.len() - 1].0);
    first.saturating_sub((WORDS - 1 - (last - first)) / 2).min(terms.len().saturating_sub(WORDS))
}
