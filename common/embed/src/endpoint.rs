//! An endpoint that answers as OpenAI's `/v1/embeddings` does.

use std::time::{Duration, UNIX_EPOCH};

use quire_model::names::shown;
use quire_model::{Clock, Code, Error, Result, SystemClock, error, refuse};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, StatusCode, Url};
use serde_json::json;

use crate::{REFUSED, body, unreachable};

const WHAT: &str = "the model's endpoint";
/// Of one request. Together they stay under OpenAI's 300,000 tokens, unless the texts may be longer than usual.
const BATCH_TEXTS: usize = 32;
const TRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// An endpoint that asks for a longer wait is not waited for, and is not called until that has passed.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_REST: Duration = Duration::from_secs(3600);
const MAX_ANSWER_BYTES: usize = 32 << 20;

pub struct Endpoint {
    client: Client,
    url: Url,
    settings: quire_proto::Endpoint,
    key: Option<String>,
    /// As the last `Retry-After` has asked.
    not_before: tokio::sync::Mutex<tokio::time::Instant>,
}

#[derive(serde::Deserialize)]
struct Answer {
    data: Vec<Item>,
}

#[derive(serde::Deserialize)]
struct Item {
    index: Option<usize>,
    embedding: Vec<f32>,
}

/// In seconds, or as a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let now = UNIX_EPOCH + Duration::from_micros(SystemClock.now().0 as u64);
    let until = || Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default());
    text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).or_else(until)
}

impl Endpoint {
    /// `url` may leave out the last part of the path.
    pub fn new(url: &str, settings: quire_proto::Endpoint, key: Option<String>) -> Result<Self> {
        let mut url = Url::parse(url).map_err(|cause| error!(BadParameter, "the model's URL is not valid: {cause}"))?;
        let base = url.path().trim_end_matches('/').trim_end_matches("/embeddings");
        url.set_path(&format!("{base}/embeddings"));
        let timeout = Duration::from_millis(settings.timeout_ms.into());
        // Texts go to the host that root has named, and to no other.
        let client = Client::builder().timeout(timeout).redirect(Policy::none()).build();
        let not_before = tokio::time::Instant::now().into();
        Ok(Self { client: client.map_err(|cause| unreachable(WHAT, cause))?, url, settings, key, not_before })
    }

    pub(crate) async fn embed(&self, texts: &[String]) -> Result<Vec<Vec<f32>>> {
        let mut vectors = Vec::with_capacity(texts.len());
        for texts in texts.chunks(BATCH_TEXTS) {
            let answer = self.with_retries(self.request(texts)).await?;
            // The cause would quote the answer, which may quote a text.
            let answer = serde_json::from_slice(&answer).ok().filter(|Answer { data }| data.len() == texts.len());
            let Some(Answer { mut data }) = answer else {
                refuse!(BadValue, "{WHAT} did not answer with JSON whose data has an embedding for each text");
            };
            data.sort_by_key(|item| item.index);
            if data.iter().enumerate().any(|(place, item)| item.index.is_some_and(|index| index != place)) {
                refuse!(BadValue, "{WHAT} numbered its embeddings wrongly");
            }
            vectors.extend(data.into_iter().map(|item| item.embedding));
        }
        Ok(vectors)
    }

    fn request(&self, texts: &[String]) -> String {
        // OpenAI refuses an empty text.
        let mut request =
            json!({"input": Vec::from_iter(texts.iter().map(|text| if text.is_empty() { " " } else { text }))});
        self.settings.model.iter().for_each(|model| request["model"] = model.as_str().into());
        self.settings.dimensions.iter().for_each(|dimensions| request["dimensions"] = (*dimensions).into());
        request.to_string()
    }

    async fn with_retries(&self, request: String) -> Result<Vec<u8>> {
        let mut tries = 0;
        loop {
            let wait = self.not_before.lock().await.saturating_duration_since(tokio::time::Instant::now());
            if wait > LONGEST_PAUSE {
                refuse!(Io, "{WHAT} has asked not to be called for another {} s", wait.as_secs());
            }
            tokio::time::sleep(wait.max(FIRST_PAUSE * ((1 << tries) - 1))).await;
            tries += 1;
            match self.send(request.clone()).await {
                Err((_, may_pass)) if may_pass && tries < TRIES => {}
                outcome => return outcome.map_err(|(cause, _)| cause),
            }
        }
    }

    /// A failure comes with whether another try may pass.
    async fn send(&self, request: String) -> Result<Vec<u8>, (Error, bool)> {
        let post = self.client.post(self.url.clone()).header(CONTENT_TYPE, "application/json").body(request);
        let lost = |cause| (unreachable(WHAT, cause), true);
        let response = self.key.iter().fold(post, |post, key| post.bearer_auth(key)).send().await.map_err(lost)?;
        let status = response.status();
        if status.is_success() {
            let too_long = || (error!(Limit, "{WHAT} answered with over {} MiB", MAX_ANSWER_BYTES >> 20), false);
            return body(response, MAX_ANSWER_BYTES).await.map_err(lost)?.ok_or_else(too_long);
        }
        if let Some(wait) = retry_after(&response) {
            *self.not_before.lock().await = tokio::time::Instant::now() + wait.min(LONGEST_REST);
        }
        let may_pass =
            status.is_server_error() || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
        // The answer to a wrong key quotes some of it.
        let told = body(response, 64 << 10).await.ok().flatten().filter(|_| ![401, 403].contains(&status.as_u16()));
        let told = told.and_then(|told| serde_json::from_slice::<serde_json::Value>(&told).ok());
        let told = told.as_ref().and_then(|told| told["error"]["message"].as_str());
        let told = told.map(|told| self.key.iter().fold(told.to_owned(), |told, key| told.replace(key, "***")));
        let told = told.map(|told| format!(": {}", shown(&told))).unwrap_or_default();
        let code = if [400, 413, 422].contains(&status.as_u16()) { REFUSED } else { Code::Io };
        Err((Error::new(code, format!("{WHAT} answered {status}{told}")), may_pass))
    }
}
