//! `aliquot replay`, as a user's program sees it.
#![cfg(test)]

use std::fs;
use std::process::Command;

const NODES: &str = "sn,cpu_milli,memory_mib,gpu,model\nash,8000,9000,2,A10G\nbirch,8000,9000,1,A10\ncedar,4000,9000,0,\n";
const HEADER: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n";

struct Run {
    status: i32,
    table: String,
    remarks: String,
    /// The file `out`.
    written: String,
}

fn replay(nodes: impl AsRef<[u8]>, pods: &str, flags: &str) -> Run {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("nodes.csv"), nodes).unwrap();
    fs::write(directory.path().join("pods.csv"), pods).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_aliquot"));
    let input = if pods.starts_with("job_id") { "--jobs=pods.csv" } else { "--pods=pods.csv" };
    command.args(["replay", "--nodes=nodes.csv", input]).args(flags.split_whitespace());
    let output = command.current_dir(&directory).output().unwrap();
    let [table, remarks] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    let written = fs::read_to_string(directory.path().join("out")).unwrap_or_default();
    Run { status: output.status.code().unwrap(), table, remarks, written }
}

/// Shapes that repeat only after many pods, for about 130 % of twenty nodes of four cards.
fn mixed() -> (String, String) {
    let node = |at| format!("n{at},{},64000,4,T4\n", 24000 + at % 3 * 12000);
    let pod = |at: usize| {
        let (cards, share) = [(1, 300), (1, 1000), (1, 700), (0, 0), (1, 450), (2, 1000), (1, 250)]
            [at * at % 13 % 7];
        format!("p{at},{},1000,{cards},{share},\n", 2000 + at * 7 % 5 * 1500)
    };
    let header = NODES.lines().next().unwrap();
    (
        format!("{header}\n{}", (0..20).map(node).collect::<String>()),
        HEADER.to_owned() + &(0..170).map(pod).collect::<String>(),
    )
}

#[test]
fn every_policy_keeps_to_models_cpu_and_room_and_places_all_that_fit() {
    let pods = "exact,1,1,1,600,A10\nno-such-model,1,1,1,1,H100\ntoo-much-cpu,8001,1,1,1,\n\"=a,b\",1,1,2,1000,\nrest,1,1,1,400,\nfull,1,1,1,1,\n";
    let expected = "pod,node,gpus\nexact,birch,0\nno-such-model,,\ntoo-much-cpu,,\n\"'=a,b\",ash,0|1\nrest,birch,0\nfull,,\n";
    for policy in ["headroom", "binpack", "spread", "fgd", "best-fit"] {
        let run = replay(
            NODES,
            &format!("{HEADER}{pods}"),
            &format!("--policy={policy} --placements=out"),
        );
        assert_eq!((run.status, &*run.written), (0, expected), "{policy}: {}", run.remarks);
        assert!(run.table.contains("100.00%") && run.table.contains("3 of 6"), "{}", run.table);
    }
}

#[test]
fn no_placement_depends_on_the_pods_that_come_later() {
    let (nodes, pods) = mixed();
    let first_half: String = pods.split_inclusive('\n').take(80).collect();
    let [all, half] = [&pods, &first_half].map(|it| replay(&nodes, it, "--placements=out").written);
    assert!(half.lines().count() == 80 && all.starts_with(&half));
}

#[test]
fn policies_are_compared_in_a_table_and_a_plot_with_or_without_departures() {
    let (nodes, pods) = mixed();
    for flags in ["--compare --plot=out", "--compare --plot=out --churn=100"] {
        let run = replay(&nodes, &pods, flags);
        let figure =
            |row: &str| row.split_whitespace().nth(1)?.strip_suffix('%')?.parse::<f64>().ok();
        let figures: Vec<_> = run.table.lines().skip(1).map(|row| figure(row).unwrap()).collect();
        assert!(
            figures.len() == 5 && figures[0] > figures[2],
            "headroom must beat spread:\n{}",
            run.table
        );
        assert!(run.written.matches("<polyline").count() == 5 && !run.written.contains("NaN"));
    }
}

#[test]
fn a_file_from_a_spreadsheet_reads_as_a_clean_one() {
    let (nodes, pods) = mixed();
    let saved = format!(
        "\u{feff}{}\r\n,,,,\r\n",
        nodes.replace(',', " , ").replace('\n', "\r\n").replace("sn", "SN")
    );
    let utf16: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let written = [nodes.as_bytes(), saved.as_bytes(), &utf16]
        .map(|it| replay(it, &pods, "--placements=out").written);
    assert!(!written[0].is_empty() && written.iter().all(|it| *it == written[0]));
}

#[test]
fn a_broken_file_is_refused_with_its_line_and_the_remedy() {
    let cases = [
        (NODES.replace(',', ";"), "a,1,1,1,1,", "nodes.csv:1: the columns have semicolons"),
        (
            NODES.replace("birch", "ash"),
            "a,1,1,1,1,",
            "nodes.csv:3: sn is \"ash\"; give each row a name",
        ),
        (
            NODES.into(),
            "a,1,1,1,1001,",
            "pods.csv:2: gpu_milli is \"1001\"; write a whole number from 0 to 1000",
        ),
        (format!("{NODES}Total,20000,27000,3,\n"), "a,1,1,1,1,", "nodes.csv:5: sn is \"Total\""),
        (NODES.into(), "a,1,1,1,0,", "pods.csv:2: gpu_milli is 0"),
        (NODES.into(), "a,1,1,0,500,", "pods.csv:2: num_gpu is 0"),
        (NODES.into(), "a,1,-1,1,1,", "pods.csv:2: memory_mib"),
        (NODES.into(), "a,1,1,1,1,T4,A10", "pods.csv:2: the row has more fields"),
    ];
    for (nodes, pod, complaint) in cases {
        let run = replay(nodes, &format!("{HEADER}{pod}\n"), "");
        assert!(run.status == 1 && run.remarks.contains(complaint), "{complaint}: {}", run.remarks);
    }
    assert_eq!(replay(NODES, HEADER, "--policy=tightest").status, 2);
    assert_eq!(replay(NODES, HEADER, "--policy=fgd,spread --placements=out").status, 2);
    assert_eq!(replay(NODES, HEADER, "--compare --plot=out").status, 0);
}

#[test]
fn left_to_kube_scheduler_a_pod_with_no_gpu_takes_the_emptiest_node_though_it_has_cards() {
    let pods = format!("{HEADER}web,3000,1000,0,0,\n");
    let node =
        |policy| replay(NODES, &pods, &format!("--placements=out --policy={policy}")).written;
    assert!(
        node("headroom").contains("web,cedar") && !node("headroom-gpus-only").contains("cedar")
    );
}

#[test]
fn with_card_sizes_a_share_has_memory_and_compute_of_its_own() {
    let nodes = "sn,cpu_milli,memory_mib,gpu,model,gpu_memory_mib\nash,8000,9000,1,A10,24000\n";
    let header = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_memory_mib\n";
    let pods = "busy,1,1,1,700,6000\ntoo-busy,1,1,1,400,1\nwhole,1,1,1,1000,\ntoo-large,1,1,1,0,18001\nrest,1,1,1,0,18000\n";
    let expected = "pod,node,gpus\nbusy,ash,0\ntoo-busy,,\nwhole,,\ntoo-large,,\nrest,ash,0\n";
    for policy in ["headroom", "binpack", "fgd", "best-fit"] {
        let run = replay(
            nodes,
            &format!("{header}{pods}"),
            &format!("--policy={policy} --gpus-only --placements=out"),
        );
        assert!(
            run.written == expected && run.table.contains("100.00%"),
            "{policy}: {}{}",
            run.table,
            run.remarks
        );
    }
    let run = replay(NODES, &format!("{header}{pods}"), "");
    assert!(run.status == 1 && run.remarks.contains("file lacks the column"), "{}", run.remarks);
}

#[test]
fn jobs_wait_until_they_fit_and_a_gang_that_has_waited_long_is_not_overtaken() {
    let nodes = "sn,cpu_milli,memory_mib,gpu,model\nash,1,1,2,T4\nbirch,1,1,2,T4\n";
    let jobs = "job_id,submission_time,duration,num_gpu\nfirst,0,500,1\n=gang,10,100,4\nearly,20,30,2\nlate,200,900,1\nhuge,0,1,5\n";
    let starts = |flags: &str| {
        let run = replay(nodes, jobs, &format!("--schedule=out {flags}"));
        assert!(run.remarks.contains("1 job never started"), "{}", run.remarks);
        assert!(
            run.written.contains("ash|birch") || run.written.contains("birch|ash"),
            "{}",
            run.written
        );
        run.written.lines().map(|it| it.rsplit_once(',').unwrap().0).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        starts("--keep-room-after=100"),
        "job_id,start_time first,0 '=gang,500 early,20 late,600 huge,"
    );
    assert_eq!(
        starts("--keep-room-after=0"),
        "job_id,start_time first,0 '=gang,1100 early,20 late,200 huge,"
    );
}

#[test]
fn moves_let_more_pods_of_several_gpus_start() {
    let (nodes, pods) = mixed();
    let figures = |flags: &str| -> Vec<f64> {
        let table = replay(&nodes, &pods, &format!("--churn=100 {flags}")).table;
        table
            .split_whitespace()
            .rev()
            .take(2)
            .map(|it| it.trim_end_matches('%').parse().unwrap())
            .collect()
    };
    let (without, with) = (figures(""), figures("--defrag"));
    assert!(without[0] == 0.0 && with[0] > 0.0 && with[1] < without[1], "{without:?} {with:?}");
}
