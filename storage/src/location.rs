//! Where a prefix is.

use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fmt,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// An absolute directory or `s3://bucket/path`. Carries all that a proxy on another host needs
/// to open it (S3 endpoint and keys too); `Display` and `Debug` show no secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Location(pub(crate) LocationKind);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum LocationKind {
    Directory(OsString),
    S3(Bucket),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Bucket {
    pub name: String,
    /// The path within the bucket, with no slash at either end.
    pub path: String,
    /// The `AWS_*` variables.
    pub variables: BTreeMap<String, String>,
}

impl Bucket {
    /// Returns a variable's value. An empty variable counts as unset.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}

impl Location {
    /// Parses a directory or an S3 URL. S3 settings come from this process's `AWS_*` variables.
    pub fn parse(text: &OsStr) -> Result<Self> {
        let variables = std::env::vars_os();
        Self::parse_with(text, variables.filter_map(|(k, v)| Some((k.into_string().ok()?, v.into_string().ok()?))))
    }

    /// Parses a directory or an S3 URL. S3 settings come from `variables`.
    pub fn parse_with(text: &OsStr, variables: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let shown = text.to_string_lossy();
        let refuse = |cause: &str| Error::BadLocation { prefix: shown.to_string(), cause: cause.into() };
        match shown.split_once("://") {
            Some(("s3", rest)) => {
                let (name, path) = rest.split_once('/').unwrap_or((rest, ""));
                if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
                    return Err(refuse(
                        "write s3://bucket/path, with a bucket name of letters, digits, dots and dashes",
                    ));
                }
                text.to_str().ok_or_else(|| refuse("an S3 path must be UTF-8"))?;
                let path = object_store::path::Path::parse(path).map_err(|error| refuse(&error.to_string()))?;
                let variables = variables.into_iter().filter(|(name, _)| name.starts_with("AWS_")).collect();
                Ok(Self(LocationKind::S3(Bucket { name: name.into(), path: path.into(), variables })))
            }
            Some((scheme, _)) if !scheme.contains('/') => Err(refuse("give a directory or s3://bucket/path")),
            _ if text.is_empty() || text.as_bytes().contains(&0) => Err(refuse("give a directory or s3://bucket/path")),
            _ => {
                let path = std::path::absolute(text).map_err(|error| refuse(&error.to_string()))?;
                Ok(Self(LocationKind::Directory(path.components().collect::<PathBuf>().into())))
            }
        }
    }

    /// The prefix's directory, or `None` on S3.
    pub fn directory(&self) -> Option<&Path> {
        match &self.0 {
            LocationKind::Directory(path) => Some(Path::new(path)),
            LocationKind::S3(_) => None,
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            LocationKind::Directory(path) => Path::new(path).display().fmt(formatter),
            LocationKind::S3(Bucket { name, path, .. }) if path.is_empty() => write!(formatter, "s3://{name}"),
            LocationKind::S3(Bucket { name, path, .. }) => write!(formatter, "s3://{name}/{path}"),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Location({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Location> {
        Location::parse_with(text.as_ref(), [("AWS_SECRET_ACCESS_KEY".into(), "hush".into())])
    }

    #[test]
    fn prefixes_are_made_absolute_and_show_no_secret() {
        assert_eq!(parse("./a/").unwrap().directory().unwrap(), std::env::current_dir().unwrap().join("a"));
        assert_eq!(format!("{:?}", parse("s3://bucket/a/b/").unwrap()), "Location(s3://bucket/a/b)");
        assert_eq!(parse("s3://bucket").unwrap().to_string(), "s3://bucket");
    }

    #[test]
    fn what_is_no_prefix_is_refused() {
        for text in ["", "s3://", "s3:///a", "s3://a b/c", "s3://b/a/../c", "gs://bucket/a", "a\0b"] {
            assert!(matches!(parse(text), Err(Error::BadLocation { .. })), "{text:?}");
        }
    }
}
