//! The real HIP runtime, on a stand-in for AMD's driver.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use crate::harmless::example;
use crate::workers::*;

const CAP: u64 = 4096;
const SHARE: &str = "memoryMiB=4096 computeThousandths=250 computeUnits=8-31,70-71 kfdId=4242";
const CHUNK: u64 = 256 * MIB;

/// Those of an MI210 that ROCm cannot start without.
const CARD: &str = "simd_count 416,mem_banks_count 1,io_links_count 1,simd_id_base 2147487744,max_waves_per_simd 8,\
    lds_size_in_kb 64,num_gws 64,wave_front_size 64,array_count 8,simd_arrays_per_engine 1,cu_per_simd_array 14,\
    simd_per_cu 4,max_slots_scratch_cu 32,gfx_target_version 90010,vendor_id 4098,device_id 29711,\
    drm_render_minor 128,num_sdma_engines 2,num_sdma_queues_per_engine 8,num_cp_queues 24,\
    max_engine_clk_fcompute 1700,fw_version 92,capability 746037888,debug_prop 470,sdma_fw_version 9,num_xcc 1";

struct Rocm {
    host: Host,
    hip: PathBuf,
}

impl Rocm {
    fn new() -> Option<Self> {
        if !cfg!(target_arch = "x86_64") {
            xtask::shell::say("SKIPPED: ROCm is built for x86-64 only");
            return None;
        }
        let hip = xtask::tools::conda("hip-6.3", &["hip-runtime-amd=6.3"]).unwrap();
        let host = Host::new();
        let files = [
            ("generation_id", "1"),
            ("system_properties", "platform_oem 0"),
            ("nodes/0/gpu_id", "0"),
            (
                "nodes/0/properties",
                "cpu_cores_count 1,simd_count 0,mem_banks_count 1,io_links_count 1",
            ),
            ("nodes/0/mem_banks/0/properties", "heap_type 0,size_in_bytes 137438953472"),
            ("nodes/0/io_links/0/properties", "type 2,node_from 0,node_to 1,weight 20,flags 1"),
            ("nodes/1/gpu_id", "4242"),
            ("nodes/1/properties", CARD),
            ("nodes/1/mem_banks/0/properties", "heap_type 1,size_in_bytes 68702699520,flags 0"),
            ("nodes/1/io_links/0/properties", "type 2,node_from 1,node_to 0,weight 20,flags 1"),
        ];
        for (name, lines) in files {
            let path = host.root().join("topology").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, lines.replace(',', "\n") + "\n").unwrap();
        }
        Some(Self { host, hip: hip.with_file_name("lib/libamdhip64.so") })
    }

    fn command(&self, tenant: &Tenant) -> Command {
        let (mut command, kfd) = (Command::new(Worker::PROGRAM), example("stand_in_kfd"));
        let limiter = tenant.directory.as_ref().map(|it| {
            command.env("ALIQUOT_LIMITS", it.path().join("limits"));
            &self.host.limiter
        });
        command.env("LD_PRELOAD", env::join_paths(limiter.into_iter().chain([&kfd])).unwrap());
        command.env("KFD_TOPOLOGY", self.host.root().join("topology"));
        command
    }

    fn start_with(&self, command: &mut Command) -> Worker {
        Worker::new(command)
            .then(&format!("keep hip dlopen '{} 257", self.hip.display()))
            .then("hipSetDevice 0")
    }

    fn start(&self, tenant: &Tenant) -> Worker {
        self.start_with(&mut self.command(tenant))
    }
}

/// What the driver has given it or may move for it, in MiB.
fn held(worker: &mut Worker) -> u64 {
    worker.must("kfd_state [0,0,0,0,0]").words[..2].iter().sum::<u64>() / MIB
}

fn free_and_total(worker: &mut Worker) -> Vec<u64> {
    worker.must("hipMemGetInfo &free &total").words.iter().map(|it| it / MIB).collect()
}

#[test]
fn hip_is_refused_past_the_cap_by_every_way_to_allocate() {
    let Some(rocm) = Rocm::new() else { return };
    let on_card = "[1,1,0,0]";
    let ways = [
        format!("hipMalloc &p {CHUNK}"),
        format!("hipExtMallocWithFlags &p {CHUNK} 1"),
        format!("hipExtMallocWithFlags &p {CHUNK} 3"),
        "hipMallocPitch &p &pitch 16384 16384".to_owned(),
        format!("hipMemCreate &p {CHUNK} {on_card} 0"),
        format!("hipMallocManaged &p {CHUNK} 1"),
    ];
    for way in ways {
        let mut native = rocm.start(&rocm.host.native());
        native.must(&format!("loop 20 {way}"));
        assert!(held(&mut native) > CAP, "{way}");

        let tenant = rocm.host.tenant(&[SHARE]);
        let mut worker = rocm.start(&tenant);
        worker.fill(&way);
        assert!((CAP - 256..=CAP).contains(&held(&mut worker)), "{way}: {}", held(&mut worker));
    }
}

#[test]
fn processes_share_the_cap_and_what_one_frees_or_dies_with_comes_back() {
    let Some(rocm) = Rocm::new() else { return };
    let tenant = rocm.host.tenant(&[SHARE]);
    let [mut first, mut second] = [(); 2].map(|()| rocm.start(&tenant));
    let most = format!("hipMalloc &p {}; hipFree $p", 3000 * MIB);
    for way in ["hipMalloc &p 2147483648", "hipMallocManaged &p 2147483648 1"] {
        first.must(way);
        assert_eq!(
            (second.ask(&most).code, free_and_total(&mut second)),
            (OUT_OF_MEMORY, vec![2048, CAP])
        );
        first.must("hipFree $p");
        until("the room to come back", || second.ask(&most).code == 0);
    }
    first.fill(&format!("hipMalloc &p {CHUNK}"));
    drop(first);
    second.must(&most);
}

#[test]
fn the_share_is_the_total_and_another_cards_limit_is_not() {
    let Some(rocm) = Rocm::new() else { return };
    for (line, total) in [(SHARE, CAP), ("memoryMiB=4096 computeThousandths=0 kfdId=7", 65520)] {
        let tenant = rocm.host.tenant(&[line]);
        let mut worker = rocm.start(&tenant).then(&format!("hipMalloc &p {CHUNK}"));
        assert_eq!(free_and_total(&mut worker), [total - 256, total]);
        assert_eq!(worker.must("hipDeviceTotalMem &total 0").words, [total * MIB]);
    }
}

#[test]
fn xnack_stays_off_as_it_would_move_memory_unseen() {
    let Some(rocm) = Rocm::new() else { return };
    let has_xnack = |tenant: Tenant| {
        let mut worker = rocm.start_with(rocm.command(&tenant).env("HSA_XNACK", "1"));
        worker.must("kfd_state [0,0,0,0,0]").words[2]
    };
    assert_eq!([rocm.host.native(), rocm.host.tenant(&[SHARE])].map(has_xnack), [1, 0]);
}

#[test]
fn a_queue_gets_only_the_shares_units_whatever_the_environment_says() {
    let Some(rocm) = Rocm::new() else { return };
    let tenant = rocm.host.tenant(&[SHARE]);
    // A stream of HIP's would wait for the card, so the queue is made by the runtime below it.
    let units = |tenant: &Tenant, variable: &str, narrowed: Option<u32>| {
        let mut worker = rocm.start_with(rocm.command(tenant).env("HSA_CU_MASK", variable));
        let card =
            worker.must("hipMalloc &p 4096; hsa_amd_pointer_info $p [56,0,0,0,0,0,0]").words[5];
        worker.must(&format!("hsa_queue_create {card} 64 0 0 0 0 0 &queue"));
        narrowed.map(|mask| worker.must(&format!("hsa_amd_queue_cu_set_mask $queue 32 [{mask}]")));
        worker.must("kfd_state [0,0,0,0,0]").words[3..].to_vec()
    };
    assert_eq!(units(&rocm.host.native(), "", None), [u64::MAX; 2]);
    for variable in ["", "0:0-103", "0:40-50"] {
        assert_eq!(units(&tenant, variable, None), [0xffff_ff00, 0xc0], "{variable}");
    }
    assert_eq!(units(&tenant, "", Some(0xffff)), [0xff00, 0]);
}
