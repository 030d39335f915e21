//! Turns the `AWS_*` variables into an S3 client's settings.

use super::{profile::Profile, retries::RetryingConnector};
use crate::location::Bucket;
use object_store::{BackoffConfig, ClientOptions, RetryConfig, aws::AmazonS3Builder};
use std::{sync::Arc, time::Duration};
use url::Url;

/// How long a request is tried again. It is longer than [`REQUEST_TIMEOUT`], so that one which times out gets another
/// try, and the two together stay under the default of `--ckpoint-timeout`.
const RETRY_FOR: Duration = Duration::from_secs(60);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(55);

/// These variables go into a header or a host name, where an unusual character would make the client panic.
const HEADER_VARIABLES: [&str; 4] = ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"];
/// These variables name a source of keys other than the instance's role.
const ROLE_VARIABLES: [&str; 3] =
    ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];
/// These variables name the files of profiles, which may hold no keys.
const PROFILE_FILE_VARIABLES: [&str; 2] = ["AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"];

pub(super) fn builder(bucket: &Bucket) -> Result<AmazonS3Builder, String> {
    let variable = |name: &str| bucket.variable(name);
    for (name, value) in HEADER_VARIABLES.iter().filter_map(|name| Some((name, variable(name)?))) {
        let is_allowed = |byte: u8| match name.ends_with("REGION") {
            true => byte.is_ascii_alphanumeric() || b"-_".contains(&byte),
            false => byte.is_ascii_graphic(),
        };
        if !value.bytes().all(is_allowed) {
            return Err(format!("{name} holds a space, a line end or another character that does not belong there"));
        }
    }
    let endpoint = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"].into_iter().find_map(variable);
    // With no keys the client asks the cloud's metadata address, and where there is none that wastes a minute.
    let no_instance_role = endpoint.is_some()
        || variable("AWS_PROFILE").is_some()
        || variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let has_other_keys = ROLE_VARIABLES.into_iter().chain(["AWS_ACCESS_KEY_ID"]).any(|name| variable(name).is_some());
    let names_files = PROFILE_FILE_VARIABLES.into_iter().any(|name| variable(name).is_some());
    let profile = match (has_other_keys, no_instance_role) {
        (true, _) => None,
        (false, true) => Some(Profile::open(bucket)?),
        (false, false) => names_files.then(|| Profile::open(bucket).ok()).flatten(),
    };

    let attempts = variable("AWS_MAX_ATTEMPTS").map_or(Ok(10), |text| text.parse::<usize>());
    let retry = RetryConfig {
        backoff: BackoffConfig {
            init_backoff: Duration::from_millis(200),
            max_backoff: Duration::from_secs(5),
            base: 3.0,
        },
        max_retries: attempts.map_err(|_| "AWS_MAX_ATTEMPTS is not a number")?.saturating_sub(1),
        retry_timeout: RETRY_FOR,
    };
    let mut builder = AmazonS3Builder::new().with_client_options(ClientOptions::new().with_timeout(REQUEST_TIMEOUT));
    for (name, value) in bucket.variables.iter().filter(|(_, value)| !value.is_empty()) {
        if let Ok(key) = name.to_ascii_lowercase().parse() {
            builder = builder.with_config(key, value);
        }
    }
    if let Some(profile) = profile {
        if let Some(region) = profile.region().filter(|_| variable("AWS_DEFAULT_REGION").is_none()) {
            builder = builder.with_region(region);
        }
        builder = builder.with_credentials(Arc::new(profile));
    }
    if let Some(region) = variable("AWS_REGION") {
        builder = builder.with_region(region);
    }
    if let Some(endpoint) = endpoint {
        let url = Url::parse(endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| format!("the endpoint {endpoint:?} is no http:// or https:// address"))?;
        builder = builder.with_endpoint(url.as_str().trim_end_matches('/'));
        if url.scheme() == "http" && variable("AWS_ALLOW_HTTP").is_none() {
            builder = builder.with_allow_http(true);
        }
    }
    Ok(builder.with_bucket_name(&bucket.name).with_retry(retry).with_http_connector(RetryingConnector))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes no client, so no request can be sent.
    fn refusal(changes: &[(&str, &str)]) -> Option<String> {
        let sound = [
            ("AWS_ENDPOINT_URL", "http://127.0.0.1:9"),
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AWS_SECRET_ACCESS_KEY", "key"),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
            ("AWS_CONFIG_FILE", "/dev/null"),
        ];
        let variables = sound.iter().chain(changes).map(|&(name, value)| (name.into(), value.into())).collect();
        builder(&Bucket { name: "bucket".into(), path: String::new(), variables }).err()
    }

    #[test]
    fn bad_settings_are_refused_by_name() {
        assert_eq!(refusal(&[]), None);
        assert_eq!(refusal(&[("AWS_ENDPOINT_URL", ""), ("AWS_ACCESS_KEY_ID", "")]), None, "the role is left to try");
        for (change, expected) in [
            (("AWS_ACCESS_KEY_ID", ""), "there are no keys"),
            (("AWS_ACCESS_KEY_ID", "id\n"), "AWS_ACCESS_KEY_ID holds"),
            (("AWS_REGION", "eu/west"), "AWS_REGION holds"),
            (("AWS_ENDPOINT_URL", "localhost:8333"), "the endpoint"),
            (("AWS_ENDPOINT_URL", "http://localhost:99999"), "the endpoint"),
            (("AWS_MAX_ATTEMPTS", "many"), "AWS_MAX_ATTEMPTS"),
        ] {
            assert!(refusal(&[change]).unwrap().starts_with(expected), "{change:?}");
        }
    }
}
