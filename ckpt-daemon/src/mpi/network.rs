//! The variables that depend on whether ranks get the stand-in libfabric, which only the hosts can tell.

use super::variables::{TransportList, setting};
use anyhow::Result;
use ckpt_abi::fabric::{self, TCP};
use ckpt_abi::message::{Mpi, Program, World};
use ckpt_lib::fabric::RDMA_PROVIDERS;

pub const PROVIDER_VARIABLE: &str = "FI_PROVIDER";

/// This is for any libfabric but the stand-in's own. The proxies have read the user's RDMA providers by then.
const PROVIDERS: TransportList = TransportList {
    name: PROVIDER_VARIABLE,
    defaults: &[TCP],
    synonyms: &[
        ("tcp;ofi_rxm", "tcp;ofi_rxm"),
        ("sockets", "sockets"),
        ("net", "net"),
        ("shm", TCP),
        (RDMA_PROVIDERS[0], TCP),
        (RDMA_PROVIDERS[1], TCP),
        (RDMA_PROVIDERS[2], TCP),
        (RDMA_PROVIDERS[3], TCP),
    ],
};

/// One of Open MPI's lists of components.
struct Framework {
    list: TransportList,
    needs_stand_in: &'static str,
    /// The components that cannot be checkpointed.
    unusable: &'static [&'static str],
}

const FRAMEWORKS: [Framework; 2] = [
    Framework {
        list: TransportList { name: "OMPI_MCA_pml", defaults: &["cm", "ob1"], synonyms: &[] },
        needs_stand_in: "cm",
        unusable: &["ucx", "yalla"],
    },
    Framework {
        // Open MPI 5 renamed vader to sm, and knows both names.
        list: TransportList {
            name: "OMPI_MCA_btl",
            defaults: &["self", "vader", "tcp", "ofi"],
            synonyms: &[("sm", "vader")],
        },
        needs_stand_in: "ofi",
        unusable: &["openib", "uct", "usnic", "ugni", "portals4", "scif", "smcuda"],
    },
];

const OPEN_MPI_WITH_STAND_IN: [(&str, &str); 6] = [
    ("OMPI_MCA_mtl", "^psm,psm2,portals4,mxm"),
    ("OMPI_MCA_mtl_ofi_tag_mode", "ofi_tag_full"),
    // The first is the name in Open MPI 4.1 and later.
    ("OMPI_MCA_opal_common_ofi_provider_include", "ckpt"),
    ("OMPI_MCA_mtl_ofi_provider_include", "ckpt"),
    // This serves windows, and messages too where `cm` is not used.
    ("OMPI_MCA_btl_ofi_mode", "2"),
    // Its hooks and the registration cache's would overwrite each other.
    ("OMPI_MCA_memory", "^patcher"),
];

/// Refuses a setting that could be checkpointed on neither network.
pub fn check(program: &Program, mpi: Mpi) -> Result<()> {
    lists(program, mpi, true).map(drop)
}

/// Completes the variables of a world that has passed [`super::prepare`].
pub fn choose_network(world: &mut World, uses_stand_in: bool) {
    for program in &mut world.programs {
        let mut variables = lists(program, world.mpi, uses_stand_in).unwrap_or_default();
        let mut set = |name, value: &str| variables.push((name, value.into()));
        set(fabric::VARIABLE, if uses_stand_in { fabric::YES } else { "" });
        if uses_stand_in {
            // rdma-core then frees what belongs to a device that a restart has taken away.
            set("RDMAV_ALLOW_DISASSOC_DESTROY", "1");
            if world.mpi != Mpi::Mpich {
                OPEN_MPI_WITH_STAND_IN.into_iter().for_each(|(name, value)| set(name, value));
            }
            if world.survive_deaths {
                set(fabric::SURVIVES_DEATHS_VARIABLE, "1");
                // Open MPI's fault tolerance does not work with `cm`.
                set("OMPI_MCA_pml", "ob1");
            }
        }
        program.env.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
    }
}

fn lists(program: &Program, mpi: Mpi, uses_stand_in: bool) -> Result<Vec<(&'static str, String)>> {
    let mut variables = Vec::new();
    if mpi != Mpi::OpenMpi {
        // To exclude an RDMA provider is not to exclude the TCP that it is narrowed to.
        let is_exclusion = setting(program, PROVIDER_VARIABLE).is_some_and(|given| given.starts_with('^'));
        let list = if is_exclusion { TransportList { synonyms: &[], ..PROVIDERS } } else { PROVIDERS };
        let mut providers = list.narrow(program, |_| true)?;
        providers.dedup();
        variables.push((PROVIDERS.name, providers.join(",")));
    }
    for framework in FRAMEWORKS.iter().filter(|_| mpi != Mpi::Mpich) {
        variables.push((framework.list.name, framework.choose(program, uses_stand_in)?));
    }
    Ok(variables)
}

impl Framework {
    fn choose(&self, program: &Program, uses_stand_in: bool) -> Result<String> {
        let usable = |words: &[&'static str]| {
            Vec::from_iter(words.iter().copied().filter(|&word| uses_stand_in || word != self.needs_stand_in))
        };
        let chosen = Some(usable(&self.list.narrow(program, |_| true)?)).filter(|words| !words.is_empty());
        let chosen = chosen.unwrap_or_else(|| usable(self.list.defaults));
        if !chosen.contains(&self.needs_stand_in) {
            return Ok(chosen.join(","));
        }
        // An Open MPI without libfabric fails if it is told to use that. So it is only told what not to use.
        let names = self.list.defaults.iter().map(|&word| (word, word)).chain(self.list.synonyms.iter().copied());
        let unwanted = names.filter(|(_, meant)| !chosen.contains(meant)).map(|(name, _)| name);
        Ok(format!("^{}", Vec::from_iter(self.unusable.iter().copied().chain(unwanted)).join(",")))
    }
}
