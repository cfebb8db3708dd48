//! Gets a model's files from the Hugging Face hub, or from a folder.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use quire_model::names::shown;
use quire_model::{Result, error, refuse};
use quire_proto::ModelFiles;
use reqwest::{Client, Url};

use crate::local::{CONFIG, Layout, MODULES, SETTINGS, TOKENIZER, TOKENIZER_SETTINGS, WEIGHTS};
use crate::{body, unreachable};

const HUB: &str = "https://huggingface.co";
const SILENCE: Duration = Duration::from_secs(300);

enum Source {
    Folder(PathBuf),
    Hub(Client, String),
}

impl Source {
    fn at(url: &str) -> Result<Self> {
        let Some(name) = url.strip_prefix("hf://") else {
            let folder =
                Url::parse(url).ok().filter(|url| url.scheme() == "file").and_then(|url| url.to_file_path().ok());
            return folder.map(Self::Folder).ok_or_else(|| {
                error!(BadParameter, "a model comes from 'hf://owner/name', 'file:///folder', or an http or https URL")
            });
        };
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_plain = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.chars().all(|next| next.is_ascii_alphanumeric() || "._-".contains(next))
        };
        if name.split('/').count() > 2 || !name.split('/').chain([revision]).all(is_plain) {
            refuse!(BadParameter, "a model of the hub is written 'hf://owner/name', or 'hf://owner/name@revision'");
        }
        let hub = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| HUB.into());
        let client = Client::builder().connect_timeout(Duration::from_secs(20)).read_timeout(SILENCE).build();
        let base = format!("{}/{name}/resolve/{revision}", hub.trim_end_matches('/'));
        Ok(Self::Hub(client.map_err(|cause| unreachable("the hub", cause))?, base))
    }

    /// `None` if there is no such file.
    async fn read(&self, path: &str, most_bytes: usize) -> Result<Option<Bytes>> {
        let too_large =
            || error!(Limit, "its {path} is larger than the {} MiB that this node can load", most_bytes >> 20);
        match self {
            Self::Folder(folder) => match tokio::fs::metadata(folder.join(path)).await {
                Err(cause) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&cause.kind()) => Ok(None),
                Ok(found) if !found.is_file() => Ok(None),
                Ok(found) if found.len() > most_bytes as u64 => Err(too_large()),
                _ => Ok(Some(tokio::fs::read(folder.join(path)).await?.into())),
            },
            Self::Hub(client, base) => {
                let (request, lost) = (client.get(format!("{base}/{path}")), |cause| unreachable("the hub", cause));
                let request =
                    std::env::var("HF_TOKEN").iter().fold(request, |request, token| request.bearer_auth(token));
                let response = request.send().await.map_err(lost)?;
                match response.status().as_u16() {
                    200 => Ok(Some(body(response, most_bytes).await.map_err(lost)?.ok_or_else(too_large)?.into())),
                    // The hub does not tell a model that is missing from one that is private.
                    401 | 403 | 404 => Ok(None),
                    _ => refuse!(Io, "the hub answered {} for {path}", response.status()),
                }
            }
        }
    }
}

/// The small files come first, so that a model that is not supported is refused before its weights are read.
pub async fn fetch(url: &str, most_bytes: usize) -> Result<ModelFiles> {
    let (source, mut model) = (Source::at(url)?, ModelFiles::default());
    let take = async |model: &mut ModelFiles, path: &str, is_needed: bool| match source.read(path, most_bytes).await? {
        None if is_needed => {
            Err(error!(UnknownObject, "{} has no {path}, or does not exist, or is private", shown(url)))
        }
        found => {
            model.files.extend(found.map(|contents| (path.into(), contents)));
            Ok(())
        }
    };
    for (path, is_needed) in [(CONFIG, true), (MODULES, false), (SETTINGS, false), (TOKENIZER_SETTINGS, false)] {
        take(&mut model, path, is_needed).await?;
    }
    for path in Layout::of(&model)?.pooling.iter().map(String::as_str).chain([TOKENIZER, WEIGHTS]) {
        take(&mut model, path, true).await?;
    }
    Ok(model)
}
