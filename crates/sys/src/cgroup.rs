//! Which cgroup a task's CPU time is charged to.

/// From the text of `/proc/PID/cgroup`: the folder of the hierarchy under the cgroup mount, and the
/// path there.
pub fn of_cpu(text: &str) -> Option<(&'static str, &str)> {
    let with = |wanted: &str| {
        text.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers
                .split(',')
                .any(|name| name == wanted)
                .then_some(path)
        })
    };
    with("cpu")
        .map(|path| ("/cpu", path))
        .or_else(|| with("").map(|path| ("", path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_cpu_hierarchy_wins_over_the_unified_one() {
        assert_eq!(
            of_cpu("0::/a\n3:cpuset:/b\n2:cpu,cpuacct:/c:d\n"),
            Some(("/cpu", "/c:d"))
        );
        assert_eq!(of_cpu("3:cpuset:/b\n0::/a\n"), Some(("", "/a")));
        assert_eq!(of_cpu("3:cpuset:/b\n"), None);
    }
}
