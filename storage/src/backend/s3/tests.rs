//! Tests against a server on loopback that misbehaves on demand, as a real one does only now and then.

use super::*;
use crate::lock;
use std::{
    collections::{BTreeMap, HashMap},
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Mutex,
};

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// The request has no effect, and is answered with this status and error code.
    Error(u16, &'static str),
    /// The request takes effect, and the connection is reset.
    Reset,
    /// The request takes effect, and is never answered.
    Silence,
}

#[derive(Default)]
struct Server {
    objects: HashMap<String, Vec<u8>>,
    faults: VecDeque<Fault>,
    ignores_conditions: bool,
    /// The `Authorization` header of the latest request.
    authorization: String,
    silent: Vec<TcpStream>,
}

impl Server {
    fn serve(&mut self, mut stream: TcpStream) {
        let mut reader = BufReader::new(&stream);
        let head: Vec<_> = (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        let mut body = vec![0; header("content-length").map_or(0, |length| length.parse().unwrap())];
        reader.read_exact(&mut body).unwrap();
        self.authorization = header("authorization").unwrap().into();
        let [method, key, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
        let is_conditional = header("if-none-match").is_some() && !self.ignores_conditions;

        let fault = self.faults.pop_front();
        let (status, reply) = match (fault, method, self.objects.get(key).cloned()) {
            (Some(Fault::Error(status, code)), ..) => (status, format!("<Error><Code>{code}</Code></Error>").into()),
            (_, "PUT", Some(_)) if is_conditional => (412, Vec::new()),
            (_, "PUT", _) => {
                self.objects.insert(key.into(), body);
                (200, Vec::new())
            }
            (_, "DELETE", _) => {
                self.objects.remove(key);
                (204, Vec::new())
            }
            (_, _, Some(bytes)) => (200, bytes),
            (_, _, None) => (404, Vec::new()),
        };
        match fault {
            Some(Fault::Silence) => self.silent.push(stream),
            Some(Fault::Reset) => {
                let at_once = libc::linger { l_onoff: 1, l_linger: 0 };
                nix::sys::socket::setsockopt(&stream, nix::sys::socket::sockopt::Linger, &at_once).unwrap();
            }
            _ => {
                let length = reply.len();
                let head =
                    format!("HTTP/1.1 {status} -\r\nconnection: close\r\netag: 1\r\ncontent-length: {length}\r\n\r\n");
                stream.write_all(&[head.as_bytes(), &reply].concat()).unwrap();
            }
        }
    }
}

fn start(variables: &[(&str, &str)]) -> (Arc<Mutex<Server>>, io::Result<S3>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let server = Arc::<Mutex<Server>>::default();
    let served = Arc::clone(&server);
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| lock(&served).serve(stream)));
    let usual = [
        ("AWS_ENDPOINT_URL", endpoint.as_str()),
        ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
        ("AWS_CONFIG_FILE", "/dev/null"),
    ];
    let variables: BTreeMap<_, _> =
        usual.iter().chain(variables).map(|&(name, value)| (name.into(), value.into())).collect();
    (server, S3::connect(&Bucket { name: "bucket".into(), path: String::new(), variables }))
}

const KEYS: [(&str, &str); 3] = [("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "key"), ("AWS_TIMEOUT", "2s")];

#[test]
fn a_commit_outlasts_each_passing_failure_and_no_other() {
    let (server, s3) = start(&KEYS);
    let s3 = s3.unwrap();
    let passing = [
        Fault::Reset,
        Fault::Silence,
        Fault::Error(409, "ConditionalRequestConflict"),
        Fault::Error(400, "RequestTimeout"),
        Fault::Error(503, "SlowDown"),
    ];
    for (index, fault) in passing.into_iter().enumerate() {
        lock(&server).faults.push_back(fault);
        s3.commit("", &index.to_string(), b"ours").unwrap_or_else(|error| panic!("{fault:?}: {error}"));
        assert_eq!(s3.get(&index.to_string()).unwrap(), b"ours");
    }
    lock(&server).faults.push_back(Fault::Reset);
    assert_eq!(s3.commit("", "0", b"another's").unwrap_err().kind(), io::ErrorKind::AlreadyExists);
    lock(&server).faults.push_back(Fault::Error(400, "ExpiredToken"));
    assert!(s3.commit("", "new", b"ours").unwrap_err().to_string().contains("ExpiredToken"));
}

#[test]
fn a_server_that_ignores_conditions_is_found_out_and_still_overwrites_no_manifest() {
    for ignores_conditions in [false, true] {
        let (server, s3) = start(&KEYS);
        let s3 = s3.unwrap();
        lock(&server).ignores_conditions = ignores_conditions;
        s3.prepare().unwrap();
        assert_eq!(s3.0.has_conditional_puts.get(), Some(&!ignores_conditions));
        assert!(lock(&server).objects.is_empty());
        s3.commit("", "manifest", b"first").unwrap();
        assert_eq!(s3.commit("", "manifest", b"second").unwrap_err().kind(), io::ErrorKind::AlreadyExists);
    }
}

#[track_caller]
fn assert_signs_with(server: &Mutex<Server>, s3: &S3, text: &str) {
    s3.overwrite("key", b"").unwrap();
    let authorization = lock(server).authorization.clone();
    assert!(authorization.contains(text), "{authorization}");
}

#[test]
fn keys_in_a_file_are_renewed_however_it_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "[default]\naws_access_key_id=no\n[job]\naws_access_key_id = old\naws_secret_access_key = a/b=\n")
        .unwrap();
    let (server, s3) = start(&[("AWS_PROFILE", "job"), ("AWS_SHARED_CREDENTIALS_FILE", file.path().to_str().unwrap())]);
    let s3 = s3.unwrap();
    assert_signs_with(&server, &s3, "Credential=old/");
    fs::write(&file, "[job]\naws_acc").unwrap();
    assert_signs_with(&server, &s3, "Credential=old/");
    fs::write(&file, "\u{feff}# renewed\r\n[job]\r\nAWS_ACCESS_KEY_ID=new \r\naws_secret_access_key=c").unwrap();
    assert_signs_with(&server, &s3, "Credential=new/");
}

#[test]
fn a_credential_process_is_asked_again_only_when_its_keys_run_out() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("config");
    let answer = folder.path().join("an answer");
    let answer_with = |id: &str, year: u32| {
        let json =
            format!(r#"{{"AccessKeyId":"{id}","SecretAccessKey":"s","Expiration":"{year}-01-01T00:00:00+00:00"}}"#);
        fs::write(&answer, json).unwrap();
    };
    fs::write(&config, format!("[profile job]\nregion = far-1\ncredential_process = cat {answer:?}\n")).unwrap();
    let variables = [("AWS_PROFILE", "job"), ("AWS_CONFIG_FILE", config.to_str().unwrap())];
    fs::write(&answer, "hush").unwrap();
    let refusal = start(&variables).1.err().unwrap().to_string();
    assert!(refusal.starts_with("the credential_process of profile job: it prints no JSON"), "{refusal}");

    answer_with("expired", 2001);
    let (server, s3) = start(&variables);
    let s3 = s3.unwrap();
    assert_signs_with(&server, &s3, "/far-1/");
    answer_with("lasting", 2200);
    assert_signs_with(&server, &s3, "Credential=lasting/");
    answer_with("needless", 2200);
    assert_signs_with(&server, &s3, "Credential=lasting/");
}
