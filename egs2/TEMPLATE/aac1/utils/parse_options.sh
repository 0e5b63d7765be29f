# shellcheck shell=bash disable=SC2154
# Kaldi-style options for aac.sh, without eval: no value is ever run.

die() {
    echo "Error: $*" >&2
    exit 1
}

mapfile -t option_names < <(sed -n 's/^\([a-z_]*\)=.*/\1/p' "$template/options.sh")

# A relative path means what it means where the user typed it, or else in the recipe's folder.
from_caller() {
    if [[ -n $1 && $1 != /* && $1 != downloads && -e $caller/$1 ]]; then
        realpath -s -- "$caller/$1"
    else
        printf '%s\n' "$1"
    fi
}

set_option() {  # NAME VALUE WHERE
    local name=${1//-/_} value=$2
    [[ " ${option_names[*]} " == *" $name "* ]] || die "$3: unknown option --$1; --help lists them"
    case $name in
        stage | stop_stage | ngpu) [[ $value =~ ^(0|[1-9][0-9]*)$ ]] || die "$3: --$1 takes a whole number, not '$value'" ;;
        nj | inference_nj | num_threads | mixup_count)
            [[ $value =~ ^[1-9][0-9]*$ ]] || die "$3: --$1 takes a number above 0, not '$value'" ;;
        gpu_inference | mixup_fluency | status | score_valid | retrieval | compare_with_paper)
            value=${value,,}
            [[ $value =~ ^(true|false)$ ]] || die "$3: --$1 takes true or false, not '$2'" ;;
        max_bad_share) [[ $value =~ ^(0|0?\.[0-9]+)$ ]] || die "$3: --$1 takes a share from 0 to below 1, not '$value'" ;;
        workdir) [[ $value == /* ]] || value=$caller/$value ;;
        *_config | *_model | submission_template | submission_report)
            [[ $3 == run.sh ]] || value=$(from_caller "$value") ;;
    esac
    printf -v "$name" '%s' "$value"
}

# Lines of `name=value` or `--name value`. A value may be quoted, and # begins a comment.
read_config() {
    local file line number=0
    local assignment='^[[:space:]]*(--)?([A-Za-z_-]+)([[:space:]]*=[[:space:]]*|[[:space:]]+)(.*)$'
    local quoted="^(\"([^\"]*)\"|'([^']*)')[[:space:]]*(#.*)?\$"
    file=$(from_caller "$1")
    [[ -f $file ]] || die "$1: no such file"
    while IFS= read -r line || [[ -n $line ]]; do
        number=$((number + 1))
        line=${line#$'\xef\xbb\xbf'}
        [[ $line =~ ^[[:space:]]*(#.*)?$ ]] && continue
        [[ $line =~ $assignment ]] || die "$1, line $number: expected name=value"
        local name=${BASH_REMATCH[2],,} value=${BASH_REMATCH[4]}
        if [[ $value =~ $quoted ]]; then
            value=${BASH_REMATCH[2]}${BASH_REMATCH[3]}
        else
            value=" $value"
            value=${value%%[[:space:]]#*}
            read -r value <<<"$value"
        fi
        set_option "$name" "$value" "$1, line $number"
    done < <(sed 's/\r$//; s/\r/\n/g' "$file")
}

# [THE RECIPE'S OPTIONS --] THE USER'S OPTIONS
parse_options() {
    local where="the command line" name value given=() index
    for value; do [[ $value == -- ]] && where=run.sh; done
    while (($#)); do
        case $1 in
            --) where="the command line" && shift && continue ;;
            -h | --help) usage && exit 0 ;;
            --*=*) name=${1%%=*} value=${1#*=} && shift ;;
            --*)
                (($# > 1)) || die "$1 needs a value, or is no option; --help lists them"
                name=$1 value=$2
                shift 2 ;;
            *) die "unexpected argument '$1'. Quote a value that has several words" ;;
        esac
        if [[ $name == --config ]]; then
            read_config "$value"
        elif [[ $where == run.sh ]]; then
            set_option "${name#--}" "$value" "$where"
        else
            given+=("${name#--}" "$value")
        fi
    done
    for ((index = 0; index < ${#given[@]}; index += 2)); do
        set_option "${given[index]}" "${given[index + 1]}" "$where"
    done
}
