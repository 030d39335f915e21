//! The keys of a profile in `~/.aws`, which may be renewed while a job runs.

use crate::{command::output_within, location::Bucket, lock};
use async_trait::async_trait;
use ini::{Ini, ParseOption, Properties};
use object_store::{CredentialProvider, aws::AwsCredential};
use serde::Deserialize;
use std::{
    io,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

/// Requests wait meanwhile, so this is shorter than the lease.
const PROCESS_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a `credential_process` is asked if it does not say when its keys expire.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(600);

/// Gives the client a profile's keys. Its files are read for every request.
#[derive(Clone)]
pub(super) struct Profile {
    files: ProfileFiles,
    keys: Arc<Mutex<Keys>>,
}

#[derive(Clone)]
struct ProfileFiles {
    name: String,
    credentials: PathBuf,
    config: PathBuf,
}

struct Keys {
    credential: Arc<AwsCredential>,
    renew_at: Instant,
}

/// What a `credential_process` prints.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ProcessOutput {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

impl Profile {
    /// Fails unless the profile that the bucket's variables name has keys now.
    pub fn open(bucket: &Bucket) -> Result<Self, String> {
        let in_home = |name| std::env::home_dir().unwrap_or_default().join(".aws").join(name);
        let file = |variable, name| bucket.variable(variable).map_or_else(|| in_home(name), PathBuf::from);
        let files = ProfileFiles {
            name: bucket.variable("AWS_PROFILE").unwrap_or("default").into(),
            credentials: file("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
            config: file("AWS_CONFIG_FILE", "config"),
        };
        let keys = files.keys()?;
        Ok(Self { files, keys: Arc::new(Mutex::new(keys)) })
    }

    pub fn region(&self) -> Option<String> {
        let settings = self.files.settings().ok()?;
        let is_name = |region: &&str| region.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        settings.get("region").filter(is_name).map(Into::into)
    }

    fn current(&self) -> Arc<AwsCredential> {
        let mut keys = lock(&self.keys);
        let began = Instant::now();
        if keys.renew_at <= began {
            match self.files.keys() {
                Ok(renewed) => *keys = renewed,
                // A file may be read just as it is rewritten, and the old keys may well be good still.
                Err(cause) => {
                    tracing::debug!("cannot renew the S3 keys: {cause}");
                    keys.renew_at = began + began.elapsed() * 10;
                }
            }
        }
        Arc::clone(&keys.credential)
    }
}

#[async_trait]
impl CredentialProvider for Profile {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        Ok(self.current())
    }
}

/// Leaves out the keys.
impl std::fmt::Debug for Profile {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Profile({})", self.files.name)
    }
}

impl ProfileFiles {
    /// The profile's settings. Those in the credentials file override those in the config file.
    fn settings(&self) -> Result<Properties, String> {
        let mut settings = Properties::new();
        let in_config = if self.name == "default" { self.name.clone() } else { format!("profile {}", self.name) };
        for (path, section) in [(&self.config, &in_config), (&self.credentials, &self.name)] {
            for (name, value) in read_ini(path)?.section(Some(section)).into_iter().flatten() {
                settings.insert(name.to_ascii_lowercase(), value);
            }
        }
        Ok(settings)
    }

    fn keys(&self) -> Result<Keys, String> {
        let settings = self.settings()?;
        let setting = |name| settings.get(name).filter(|value| !value.is_empty()).map(str::to_owned);
        let keys = if let Some((key_id, secret_key)) =
            setting("aws_access_key_id").zip(setting("aws_secret_access_key"))
        {
            Keys::new(AwsCredential { key_id, secret_key, token: setting("aws_session_token") }, Duration::ZERO)
        } else if let Some(command) = setting("credential_process") {
            run_process(&command)
                .map_err(|error| format!("the credential_process of profile {}: {error}", self.name))?
        } else {
            return Err(format!(
                "there are no keys: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the profile {} keys in {} or \
                 a credential_process in {}",
                self.name,
                self.credentials.display(),
                self.config.display()
            ));
        };
        // These go into a header, where an unusual character would make the client panic.
        let AwsCredential { key_id, token, .. } = &*keys.credential;
        let is_printable =
            token.iter().chain([key_id]).flat_map(|text| text.bytes()).all(|byte| byte.is_ascii_graphic());
        match is_printable {
            true => Ok(keys),
            false => {
                Err(format!("a key of profile {} holds a space or another character that does not belong", self.name))
            }
        }
    }
}

impl Keys {
    fn new(credential: AwsCredential, good_for: Duration) -> Self {
        Self { credential: Arc::new(credential), renew_at: Instant::now() + good_for }
    }
}

/// A missing file counts as empty.
fn read_ini(path: &Path) -> Result<Ini, String> {
    let verbatim = ParseOption { enabled_quote: false, enabled_escape: false, ..ParseOption::default() };
    match Ini::load_from_file_opt(path, verbatim) {
        Err(ini::Error::Io(error)) if error.kind() == io::ErrorKind::NotFound => Ok(Ini::new()),
        other => other.map_err(|error| format!("cannot read {}: {error}", path.display())),
    }
}

fn run_process(command: &str) -> io::Result<Keys> {
    let (status, printed) = output_within(Command::new("sh").args(["-c", command]), PROCESS_TIMEOUT)?;
    if !status.success() {
        return Err(io::Error::other(format!("it has failed ({status})")));
    }
    // The parser's own message could quote a key.
    let output: ProcessOutput = serde_json::from_slice(&printed)
        .map_err(|_| io::Error::other("it prints no JSON with AccessKeyId and SecretAccessKey"))?;
    let expires = output.expiration.and_then(|time| humantime::parse_rfc3339(&time).ok());
    let lifetime = expires.map_or(DEFAULT_LIFETIME, |time| time.duration_since(SystemTime::now()).unwrap_or_default());
    let credential = AwsCredential {
        key_id: output.access_key_id,
        secret_key: output.secret_access_key,
        token: output.session_token,
    };
    // The other half of their lifetime is left for further tries, and for a server whose clock is ahead.
    Ok(Keys::new(credential, lifetime / 2))
}
