//! A BERT model in the layout of sentence-transformers, run on the processor.

use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use quire_model::names::shown;
use quire_model::{Error, Result, error, refuse};
use quire_proto::ModelFiles;
use serde_json::Value;
use tokenizers::{Tokenizer, TruncationParams};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const MODULES: &str = "modules.json";
pub(crate) const SETTINGS: &str = "sentence_bert_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_SETTINGS: &str = "tokenizer_config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";

/// A batch holds about this many, padding included, so that its activations stay in the processor's cache.
const BATCH_TOKENS: usize = 512;

fn unsupported(cause: impl std::fmt::Display) -> Error {
    error!(NotSupported, "the model cannot be run: {cause}")
}

/// `Null` if there is no such file.
fn json(model: &ModelFiles, path: &str) -> Result<Value> {
    let Some(contents) = model.files.get(path) else { return Ok(Value::Null) };
    serde_json::from_slice(contents).map_err(|cause| unsupported(format_args!("{path}: {cause}")))
}

/// What follows the transformer. A model that does not say takes the mean of its tokens.
#[derive(Default)]
pub(crate) struct Layout {
    /// The path of the file that says how.
    pub pooling: Option<String>,
    normalizes: bool,
}

impl Layout {
    pub fn of(model: &ModelFiles) -> Result<Self> {
        let (config, mut layout) = (json(model, CONFIG)?, Self::default());
        if config["model_type"] != "bert" {
            let kind = shown(config["model_type"].as_str().unwrap_or("unknown"));
            return Err(unsupported(format_args!("its type is {kind}, and only bert runs in process")));
        }
        for module in json(model, MODULES)?.as_array().into_iter().flatten() {
            let [kind, path] = ["type", "path"].map(|name| module[name].as_str().unwrap_or_default());
            let is_plain = path.chars().all(|next| next.is_ascii_alphanumeric() || next == '_');
            match kind.rsplit('.').next() {
                Some("Transformer") if path.is_empty() => {}
                Some("Pooling") if is_plain => layout.pooling = Some(format!("{path}/{CONFIG}")),
                Some("Normalize") => layout.normalizes = true,
                _ => return Err(unsupported(format_args!("it has the module {}", shown(kind)))),
            }
        }
        Ok(layout)
    }
}

#[derive(Clone, Copy)]
enum Pooling {
    First,
    Mean,
    Max,
}

impl Pooling {
    fn of(settings: &Value) -> Result<Self> {
        let all = settings.as_object().into_iter().flatten();
        let chosen =
            all.filter(|(_, is_on)| **is_on == true).filter_map(|(name, _)| name.strip_prefix("pooling_mode_"));
        match Vec::from_iter(chosen.chain(settings["pooling_mode"].as_str()))[..] {
            ["cls_token" | "cls"] => Ok(Self::First),
            ["mean_tokens" | "mean"] => Ok(Self::Mean),
            ["max_tokens" | "max"] => Ok(Self::Max),
            _ => Err(unsupported("it pools by other means than the first token, the mean or the maximum")),
        }
    }
}

pub struct Local {
    tokenizer: Tokenizer,
    bert: BertModel,
    pooling: Pooling,
    normalizes: bool,
    lowers_case: bool,
}

impl Local {
    pub fn new(model: &ModelFiles) -> Result<Self> {
        let (layout, settings) = (Layout::of(model)?, json(model, SETTINGS)?);
        let file = |path: &str| model.files.get(path).ok_or_else(|| unsupported(format_args!("it has no {path}")));
        let config: Config = serde_json::from_slice(file(CONFIG)?).map_err(unsupported)?;
        let own = settings["max_seq_length"].as_u64().or(json(model, TOKENIZER_SETTINGS)?["model_max_length"].as_u64());
        let max_tokens = own.map_or(usize::MAX, |own| own as usize).min(config.max_position_embeddings);
        if max_tokens < 4 || config.num_attention_heads == 0 {
            return Err(unsupported("its limit on tokens, or its number of heads, is too low"));
        }
        // The file has a padding and a limit of its own, which sentence-transformers does not use either.
        let mut tokenizer = Tokenizer::from_bytes(file(TOKENIZER)?).map_err(unsupported)?;
        let cut = TruncationParams { max_length: max_tokens, ..TruncationParams::default() };
        tokenizer.with_padding(None).with_truncation(Some(cut)).map_err(unsupported)?;
        let weights = VarBuilder::from_slice_safetensors(file(WEIGHTS)?, DType::F32, &Device::Cpu);
        Ok(Self {
            bert: weights.and_then(|weights| BertModel::load(weights, &config)).map_err(unsupported)?,
            pooling: layout.pooling.map_or(Ok(Pooling::Mean), |path| Pooling::of(&json(model, &path)?))?,
            normalizes: layout.normalizes,
            lowers_case: settings["do_lower_case"] == true,
            tokenizer,
        })
    }

    fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        let text = if self.lowers_case { text.to_lowercase() } else { text.into() };
        Ok(self.tokenizer.encode_fast(text, true).map_err(unsupported)?.get_ids().into())
    }

    pub(crate) fn embed(&self, texts: &[String], given_up: &AtomicBool) -> Result<Vec<Vec<f32>>> {
        let tokens = texts.iter().map(|text| self.tokens(text)).collect::<Result<Vec<_>>>()?;
        let (mut order, mut vectors) = (Vec::from_iter(0..texts.len()), vec![Vec::new(); texts.len()]);
        order.sort_by_key(|place| std::cmp::Reverse(tokens[*place].len()));
        let mut rest = &order[..];
        while let Some(longest) = rest.first().map(|first| tokens[*first].len().max(1)) {
            if given_up.load(Ordering::Relaxed) {
                refuse!(Cancelled, "nobody waits for the vectors");
            }
            let batch;
            (batch, rest) = rest.split_at((BATCH_TOKENS / longest).clamp(1, rest.len()));
            let made = self.run(&Vec::from_iter(batch.iter().map(|place| &tokens[*place][..])), longest);
            batch.iter().zip(made.map_err(unsupported)?).for_each(|(place, vector)| vectors[*place] = vector);
        }
        Ok(vectors)
    }

    fn run(&self, texts: &[&[u32]], length: usize) -> candle_core::Result<Vec<Vec<f32>>> {
        let padded = |value: fn(Option<&u32>) -> u32| {
            let values = texts.iter().flat_map(|tokens| (0..length).map(move |place| value(tokens.get(place))));
            Tensor::from_vec(values.collect(), (texts.len(), length), &Device::Cpu)
        };
        let (ids, mask) = (padded(|id| id.copied().unwrap_or(0))?, padded(|id| id.is_some().into())?);
        let states = self.bert.forward(&ids, &ids.zeros_like()?, Some(&mask))?;
        let pooled = |(place, tokens): (usize, &&[u32])| {
            let own = states.get(place)?.narrow(0, 0, tokens.len().max(1))?;
            let mut vector: Vec<f32> = match self.pooling {
                Pooling::First => own.get(0)?,
                Pooling::Mean => own.mean(0)?,
                Pooling::Max => own.max(0)?,
            }
            .to_vec1()?;
            if self.normalizes {
                let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
                vector.iter_mut().for_each(|value| *value /= length);
            }
            Ok(vector)
        };
        texts.iter().enumerate().map(pooled).collect()
    }
}
