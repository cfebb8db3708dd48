//! Checks tokens against the keys that an OpenID Connect issuer publishes.

use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Header, Validation};
use parking_lot::Mutex;
use quire_model::names::shown;
use quire_model::{Result, error, refuse};
use reqwest::Url;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

/// Keys are fetched again after this, or sooner for a token that none of them has signed.
const FRESH_FOR: Duration = Duration::from_secs(300);
/// While the issuer cannot be reached, its last keys count for this long.
const KEPT_FOR: Duration = Duration::from_secs(3600);
const FETCH_GAP: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

pub struct Issuer {
    url: String,
    audience: String,
    roles_claim: String,
    http: reqwest::Client,
    known: Mutex<Known>,
    /// When the last fetch began. It is locked while one runs.
    fetching: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Clone, Default)]
struct Known {
    tried: Option<Instant>,
    keys: Option<Arc<Keys>>,
}

struct Keys {
    fetched: Instant,
    /// As the issuer spells itself.
    issuer: String,
    /// Each with its id.
    all: Vec<(Option<String>, DecodingKey)>,
}

pub(super) struct Claims {
    pub subject: String,
    pub roles: Vec<String>,
    pub expires: u64,
}

/// Whether the text has the form of a JWT, signed or not.
pub fn is_token(text: &str) -> bool {
    text.starts_with("ey") && text.matches('.').count() == 2 && text.len() > 32
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}

/// Whoever could change the keys on their way could log in as anyone.
fn safe_url(text: &str) -> Result<Url> {
    let is_safe = |url: &Url| url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url));
    let url = Url::parse(text).ok().filter(is_safe);
    url.ok_or_else(|| error!(BadParameter, "{} is no https:// URL; http:// is for loopback alone", shown(text)))
}

impl Issuer {
    /// Asks the issuer nothing until the first token comes, so a node starts without it.
    pub fn new(url: &str, audience: &str, roles_claim: &str) -> Result<Self> {
        let http = reqwest::Client::builder().timeout(FETCH_TIMEOUT).redirect(reqwest::redirect::Policy::none());
        let http = if is_loopback(&safe_url(url)?) { http.no_proxy() } else { http };
        Ok(Self {
            url: url.trim_end_matches('/').into(),
            audience: audience.into(),
            roles_claim: roles_claim.into(),
            http: http.build().map_err(|cause| error!(Io, "cannot set up HTTPS: {cause}"))?,
            known: Mutex::default(),
            fetching: tokio::sync::Mutex::default(),
        })
    }

    /// The error is for the server's log.
    pub(super) async fn verify(&self, token: &str) -> Result<Claims, &'static str> {
        let header =
            jsonwebtoken::decode_header(token).ok().filter(|header| header.alg.family() != AlgorithmFamily::Hmac);
        let (header, asked) = (header.ok_or("it is no JWT with a public-key signature")?, Instant::now());
        let is_fresh = self.known.lock().tried.is_some_and(|tried| tried.elapsed() < FRESH_FOR);
        if let Some(verdict) = is_fresh.then(|| self.judge(token, &header)).flatten() {
            return verdict;
        }
        self.refresh(asked).await;
        self.judge(token, &header).unwrap_or(Err("no key of the issuer has signed it"))
    }

    /// `None` if no known key has signed it.
    fn judge(&self, token: &str, header: &Header) -> Option<Result<Claims, &'static str>> {
        let keys = self.known.lock().keys.clone().filter(|keys| keys.fetched.elapsed() < KEPT_FOR)?;
        let mut wanted = Validation::new(header.alg);
        wanted.set_issuer(&[&keys.issuer]);
        wanted.set_audience(&[&self.audience]);
        wanted.set_required_spec_claims(&["iss", "aud", "sub", "exp"]);
        // The library allows a minute for the issuer's clock. The identity holds `exp` to the second.
        wanted.validate_nbf = true;
        let mut named = keys.all.iter().filter(|(id, _)| header.kid.is_none() || *id == header.kid);
        named.find_map(|(_, key)| match jsonwebtoken::decode::<Value>(token, key, &wanted) {
            Ok(token) => Some(Ok(self.claims(&token.claims))),
            Err(cause) => Some(Err(match cause.kind() {
                ErrorKind::ExpiredSignature | ErrorKind::ImmatureSignature => "it has expired, or is not valid yet",
                ErrorKind::InvalidIssuer => "it names another issuer",
                ErrorKind::InvalidAudience => "it is for another audience",
                ErrorKind::MissingRequiredClaim(_) | ErrorKind::InvalidClaimFormat(_) => {
                    "it lacks iss, aud, sub or exp"
                }
                _ => return None,
            })),
        })
    }

    fn claims(&self, claims: &Value) -> Claims {
        let nested = || self.roles_claim.split('.').fold(claims, |within, name| &within[name]);
        let roles = claims.get(&self.roles_claim).unwrap_or_else(nested);
        let roles = roles.as_array().map_or(std::slice::from_ref(roles), Vec::as_slice);
        Claims {
            subject: claims["sub"].as_str().unwrap_or_default().into(),
            roles: roles.iter().filter_map(Value::as_str).map(str::to_owned).collect(),
            expires: claims["exp"].as_f64().unwrap_or_default() as u64,
        }
    }

    /// Returns after a fetch that began later than `asked`. All who wait share one.
    async fn refresh(&self, asked: Instant) {
        let mut began = self.fetching.lock().await;
        match *began {
            Some(began) if self.known.lock().tried == Some(began) && began > asked => return,
            Some(began) => sleep_until(began + FETCH_GAP).await,
            None => {}
        }
        *began = Some(Instant::now());
        let fetched =
            self.fetch().await.inspect_err(|cause| tracing::warn!(%cause, "the OIDC issuer's keys cannot be read"));
        let mut known = self.known.lock();
        *known = Known { tried: *began, keys: fetched.ok().map(Arc::new).or(known.keys.take()) };
    }

    async fn fetch(&self) -> Result<Keys> {
        let discovery = self.document(&format!("{}/.well-known/openid-configuration", self.url)).await?;
        let issuer = discovery["issuer"].as_str().unwrap_or_default();
        if issuer.trim_end_matches('/') != self.url {
            refuse!(Protocol, "{} calls itself {}", self.url, shown(issuer));
        }
        let set = self.document(discovery["jwks_uri"].as_str().unwrap_or_default()).await?;
        // A set may also hold keys for encryption, and kinds that are unknown here.
        let signing = |key: &Value| {
            let key: Jwk = serde_json::from_value(key.clone()).ok()?;
            let signs = key.common.public_key_use.as_ref().is_none_or(|usage| *usage == PublicKeyUse::Signature);
            Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok().filter(|_| signs)?))
        };
        let all = set["keys"].as_array().into_iter().flatten().filter_map(signing).collect();
        Ok(Keys { fetched: Instant::now(), issuer: issuer.into(), all })
    }

    async fn document(&self, url: &str) -> Result<Value> {
        let failed = |cause: reqwest::Error| error!(Unavailable, "{cause:?}");
        let (mut reply, mut body) = (self.http.get(safe_url(url)?).send().await.map_err(failed)?, Vec::new());
        if !reply.status().is_success() {
            refuse!(Unavailable, "{} answers {}", reply.url(), reply.status());
        }
        while let Some(chunk) = reply.chunk().await.map_err(failed)? {
            body.extend(chunk);
            if body.len() > MAX_DOCUMENT_BYTES {
                refuse!(Limit, "{} is longer than {MAX_DOCUMENT_BYTES} bytes", reply.url());
            }
        }
        serde_json::from_slice(&body).map_err(|cause| error!(Protocol, "{} is no JSON: {cause}", reply.url()))
    }
}
