-- Written by oneburst. It refuses a job that Slurm would accept and should not, and keeps jobs that use no GPU off
-- the VMs that have one.
--
-- The site's own job_submit.lua, if there is one, stands above. `local_folders` and the names of three files are set just
-- before this text. `mixed_partitions` and `no_gpu_feature` are set after it, if a partition has both kinds of VM.

local site_submit = slurm_job_submit

-- srun and salloc wait a second after this error, and try again.
local EAGAIN = 11

-- In milliseconds of Unix time, or nil if the agent is not reconfiguring Slurm.
local function end_of_reconfigure()
    local file = io.open(reconfiguring_file)
    if not file then
        return nil
    end
    local time = tonumber(file:read("*a"))
    file:close()
    return time
end

-- The slurmctld that a reconfigure starts is not the one that it ends.
local reconfigure_at_start = end_of_reconfigure()

local function is_being_replaced()
    local time = end_of_reconfigure()
    return time ~= nil and time ~= reconfigure_at_start and os.time() * 1000 < time
end

local function is_denied(user_name)
    local file = io.open(denied_users_file)
    if not file then
        return false
    end
    local found = false
    for name in file:lines() do
        found = found or name == user_name
    end
    file:close()
    return found
end

-- Only what is certain from the path alone. Each worker's prolog judges the rest by its own mounts.
local function is_local(path)
    if path == "/dev/null" or path:find("/../", 1, true) then
        return false
    end
    for _, folder in ipairs(local_folders) do
        if path:sub(1, #folder + 1) == folder .. "/" then
            return true
        end
    end
    return path:match("^/+[^/]+$") ~= nil
end

local function lost_output(job)
    if not job.script or not job.work_dir then
        return nil
    end
    for _, file in ipairs({ job.std_out or "slurm-%j.out", job.std_err }) do
        local path = file:sub(1, 1) == "/" and file or job.work_dir:gsub("/$", "") .. "/" .. file
        if is_local(path) then
            return path
        end
    end
end

local function is_set(text)
    return text ~= nil and text ~= ""
end

local function asks_for_gres(job)
    for _, field in ipairs({ "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task" }) do
        if (job[field] or ""):find("gres", 1, true) then
            return true
        end
    end
    return job.ntasks_per_gpu ~= slurm.NO_VAL16
end

local function default_partition(partitions)
    for name, partition in pairs(partitions) do
        if partition.flag_default == 1 then
            return name
        end
    end
end

local function is_in_a_mixed_partition(job, partitions)
    for name in (job.partition or ""):gmatch("[^,]+") do
        if mixed_partitions[name] then
            return true
        end
    end
    return not is_set(job.partition) and mixed_partitions[default_partition(partitions) or ""]
end

-- The agent takes the feature away again if only VMs with GPUs can run the job. A job that names its nodes, by name, by
-- a reservation or by a constraint with brackets or counts, is left as it is.
local function keep_off_gpus(job, partitions)
    local own = job.features or ""
    if not mixed_partitions or asks_for_gres(job) or is_set(job.req_nodes) or is_set(job.reservation)
        or own:find("[%[(*]") or own:find(no_gpu_feature, 1, true) or not is_in_a_mixed_partition(job, partitions) then
        return
    end
    if own:find("|", 1, true) then
        own = "(" .. own .. ")"
    end
    job.features = own == "" and no_gpu_feature or own .. "&" .. no_gpu_feature
end

-- For a job that somebody waits for, and that names one partition or none.
local function tell_of_boots(job, partitions)
    local file = not job.script and io.open(boot_notice_file)
    if not file then
        return
    end
    local own = is_set(job.partition) and job.partition or default_partition(partitions)
    local nodes = job.min_nodes ~= slurm.NO_VAL and job.min_nodes or 1
    for line in file:lines() do
        local partition, nodes_up, text = line:match("^(%S+) (%d+) (.*)")
        if partition == own and tonumber(nodes_up) < nodes then
            slurm.log_user("%s", text)
        end
    end
    file:close()
end

function slurm_job_submit(job, partitions, submit_uid)
    if submit_uid ~= 0 and is_denied(job.user_name) then
        slurm.log_user("the account %s is locked or has expired: ask the cluster's administrator", job.user_name)
        return slurm.ESLURM_ACCESS_DENIED
    end
    -- Such a job would get its nodes at once, and its launch would be lost with this slurmctld.
    if not job.script and is_being_replaced() then
        return EAGAIN
    end
    -- The site's function may change the paths, so it comes before they are judged.
    if site_submit then
        local result = site_submit(job, partitions, submit_uid)
        if result ~= nil and result ~= slurm.SUCCESS then
            return result
        end
    end
    local path = lost_output(job)
    if path then
        slurm.log_user("the job's output %s would be on a worker's own disk, and be lost with that VM. "
            .. "Submit it from a shared folder, such as one in /home, or use --output=/dev/null", path)
        return slurm.ERROR
    end
    keep_off_gpus(job, partitions)
    tell_of_boots(job, partitions)
    return slurm.SUCCESS
end

slurm_job_modify = slurm_job_modify or function()
    return slurm.SUCCESS
end
