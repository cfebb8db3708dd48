//! A MinIO server with one bucket.

use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, RetryConfig};
use quire_model::{Error, Result, error, refuse};
use tokio::process::{Child, Command};

use crate::session::eventually;

pub const BUCKET: &str = "quire";
const USER: &str = "quire";
const START_WITHIN: Duration = Duration::from_secs(60);

pub struct Store {
    pub address: SocketAddr,
    /// It does not pass through the proxy.
    pub bucket: AmazonS3,
    secret: String,
    pub(crate) server: Child,
}

pub fn failure(cause: object_store::Error) -> Error {
    error!(Io, "MinIO: {cause}")
}

/// A program that ends with this one, has none of its variables, and adds its output to a log.
pub(crate) fn command(program: &Path, log: &Path) -> Result<Command> {
    let (log, mut command) = (File::options().create(true).append(true).open(log)?, Command::new(program));
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "QUIRE_LOG"));
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
    Ok(command)
}

fn variables(address: SocketAddr, secret: &str) -> [(&'static str, String); 3] {
    let endpoint = format!("http://{address}");
    [("AWS_ENDPOINT", endpoint), ("AWS_ACCESS_KEY_ID", USER.into()), ("AWS_SECRET_ACCESS_KEY", secret.into())]
}

impl Store {
    pub async fn start(program: &Path, folder: &Path, address: SocketAddr, secret: &str) -> Result<Self> {
        let (data, log) = (folder.join("minio"), folder.join("minio.log"));
        std::fs::create_dir_all(data.join(BUCKET))?;
        let mut minio = command(program, &log)?;
        minio.args(["server", "--address", &address.to_string()]).arg(data).env("HOME", folder);
        minio.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        minio.envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", secret)]);
        let mut server = minio.spawn().map_err(|cause| Error::from(cause).within(program.display()))?;
        let mut builder = AmazonS3Builder::new().with_bucket_name(BUCKET).with_allow_http(true);
        for (name, value) in variables(address, secret) {
            builder = builder.with_config(name.to_lowercase().parse().map_err(failure)?, value);
        }
        let bucket =
            builder.with_retry(RetryConfig { max_retries: 0, ..Default::default() }).build().map_err(failure)?;
        tokio::select! {
            listed = eventually(START_WITHIN, async || bucket.list_with_delimiter(None).await.map_err(failure)) => listed?,
            _ = server.wait() => refuse!(Io, "MinIO has exited; see {}", log.display()),
        };
        Ok(Self { address, bucket, secret: secret.into(), server })
    }

    /// For a node that reaches the store at this address.
    pub fn variables(&self, address: SocketAddr) -> [(&'static str, String); 3] {
        variables(address, &self.secret)
    }
}
