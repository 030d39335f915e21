//! Loads libpmix, and tells it about the job.

use super::ffi::{Array, Info, Library, Proc, Value, bindings::*, c_string};
use ckpt_abi::{
    call::PMIX_VARIABLE,
    message::{Launch, World},
};
use std::{
    collections::HashSet,
    ffi::{CString, OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::Path,
};

const SYSTEM_LIBRARY: &str = "libpmix.so.2";

/// The variables for the server alone. Ranks do not inherit them.
const SERVER_SETTINGS: [(&str, &str); 3] = [
    // The other stores share files with the ranks, and the other check of identity needs munge.
    ("PMIX_MCA_gds", "hash"),
    ("PMIX_MCA_psec", "native"),
    // The server has no use for the topology, and hwloc's plug-ins open devices that CRIU cannot save.
    ("HWLOC_PLUGINS_PATH", "/dev/null"),
];

/// Loads the first of `candidates` that will load, or else the system's libpmix.
pub fn load_library(candidates: &[OsString]) -> Result<Library, String> {
    for (name, value) in SERVER_SETTINGS {
        Library::set_variable(name, value);
    }
    if let Some(library) = candidates.iter().find_map(|path| Library::load(path).ok()) {
        return Ok(library);
    }
    Library::load(OsStr::new(SYSTEM_LIBRARY)).map_err(|error| {
        format!(
            "Open MPI programs need libpmix, and none could be loaded ({error}). \
             Install it (Debian: libpmix2), or give its path in {PMIX_VARIABLE}"
        )
    })
}

/// Returns the job's PMIx namespace.
pub fn namespace(world: &World) -> String {
    format!("ckpt-{}", world.id)
}

/// Starts the server's threads, and registers the job and this node's ranks with it.
pub fn init_server(library: &Library, launch: &Launch) -> Result<(), String> {
    let folder = Path::new(&launch.scratch).join("pmix");
    fs::create_dir_all(folder.join("job")).map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
    let names = node_names(&launch.world);
    let namespace = namespace(&launch.world);
    let server_namespace = c_string(format!("{namespace}-servers"));
    let host = c_string(&names[launch.node as usize]);
    let tmpdir = c_path(&folder);
    library.server_init(&[
        Info::new(PMIX_SERVER_NSPACE, Value::text(&server_namespace)),
        Info::new(PMIX_SERVER_RANK, Value::rank(launch.node)),
        Info::new(PMIX_SERVER_TMPDIR, Value::text(&tmpdir)),
        Info::new(PMIX_SYSTEM_TMPDIR, Value::text(&tmpdir)),
        Info::new(PMIX_HOSTNAME, Value::text(&host)),
        Info::new(PMIX_HOSTNAME_KEEP_FQDN, Value::flag(true)),
    ])?;

    // Open MPI keeps its session folders in these two, so TMPDIR can stay the user's.
    let job_folder = c_path(&folder.join("job"));
    let folders = vec![
        Info::new(PMIX_TMPDIR, Value::text(&tmpdir)),
        Info::new(PMIX_NSDIR, Value::text(&job_folder)),
        Info::new(PMIX_TDIR_RMCLEAN, Value::flag(true)),
    ];
    let local_ranks = launch.world.nodes[launch.node as usize].ranks.len();
    register_job(library, &launch.world, &names, local_ranks, folders)?;
    for &rank in &launch.world.nodes[launch.node as usize].ranks {
        library.register_client(&Proc::new(&namespace, rank))?;
    }
    Ok(())
}

/// Another world's ranks have servers of their own, even on this node, so its nodes get names of their own.
pub fn register_other_world(library: &Library, world: &World) -> Result<(), String> {
    let names: Vec<_> = node_names(world).iter().map(|name| format!("w{}-{name}", world.id)).collect();
    register_job(library, world, &names, 0, Vec::new())
}

fn register_job(
    library: &Library,
    world: &World,
    node_names: &[String],
    local_ranks: usize,
    further: Vec<Info>,
) -> Result<(), String> {
    let node_map = c_string(node_names.join(","));
    let rank_lists = world.nodes.iter().map(|node| node.ranks.iter().map(u32::to_string).collect::<Vec<_>>().join(","));
    let rank_map = c_string(rank_lists.collect::<Vec<_>>().join(";"));
    let universe = world.universe_size.unwrap_or(world.size());
    let hosts: Vec<_> = node_names.iter().map(c_string).collect();
    let rank_infos = describe_ranks(world, &hosts);
    let rank_arrays: Vec<_> = rank_infos.iter().map(|infos| Array::of_infos(infos)).collect();

    let mut job = vec![
        Info::new(PMIX_JOB_SIZE, Value::u32(world.size())),
        Info::new(PMIX_UNIV_SIZE, Value::u32(universe)),
        Info::new(PMIX_MAX_PROCS, Value::u32(universe)),
        Info::new(PMIX_JOB_NUM_APPS, Value::u32(world.programs.len() as u32)),
        Info::new(PMIX_NODE_MAP, Value::text(&node_map)),
        Info::new(PMIX_PROC_MAP, Value::text(&rank_map)),
    ];
    job.extend(further);
    job.extend(rank_arrays.iter().map(|array| Info::new(PMIX_PROC_INFO_ARRAY, Value::array(array))));
    library.register_namespace(&namespace(world), local_ranks, &job)
}

/// Lists, for each rank of the world, where it runs. `hosts` has each node's name.
fn describe_ranks<'a>(world: &World, hosts: &'a [CString]) -> Vec<[Info<'a>; 6]> {
    let mut all = Vec::new();
    for ((node, host), node_id) in world.nodes.iter().zip(hosts).zip(0..) {
        for (&rank, local_rank) in node.ranks.iter().zip(0..) {
            let section = world.program_of(rank).map_or(0, |(section, _)| section as u32);
            all.push([
                Info::new(PMIX_RANK, Value::rank(rank)),
                Info::new(PMIX_APPNUM, Value::u32(section)),
                Info::new(PMIX_LOCAL_RANK, Value::u16(local_rank)),
                Info::new(PMIX_NODE_RANK, Value::u16(local_rank)),
                Info::new(PMIX_NODEID, Value::u32(node_id)),
                Info::new(PMIX_HOSTNAME, Value::text(host)),
            ]);
        }
    }
    all
}

/// Gives each node a name of its own. PMIx takes ranks with one host name to share memory, and two nodes on one host
/// do not.
pub fn node_names(world: &World) -> Vec<String> {
    let mut taken = HashSet::new();
    let mut names = Vec::new();
    for (id, node) in world.nodes.iter().enumerate() {
        let is_first_on_host = taken.insert(&node.host);
        names.push(if is_first_on_host { node.host.clone() } else { format!("{id}-{}", node.host) });
    }
    names
}

fn c_path(path: &Path) -> CString {
    c_string(path.as_os_str().as_bytes())
}
